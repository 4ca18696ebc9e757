"""Let features with few values share a byte, so that one histogram update counts them all.

A bundle's byte is a number whose digits are its members' bins. It is counted in extra bins after
the features', and summing over the other digits gives each member's histogram exactly.
"""

import math
from typing import NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array, S, U
from gradwood.runtime.kernels.intrinsics import flat
from gradwood.runtime.kernels.jit import subroutine
from gradwood.runtime.workers import current
from gradwood.trees.binning.edges import BYTE_BINS

_ROWS_FOR_A_CELL = 100  # each node pays for every cell of a bundle, and saves only by the row


class Bundles(NamedTuple):
    """How features map to the bytes of a row. Each adds (bin - lowest) * unit to its byte."""

    starts: Array  # (n_bytes + 8,) int64: where each byte is counted in a histogram, then zeros
    sizes: Array  # (n_bytes,) int64: how many values each takes
    digits: Array  # (n_features, 3) int64: (byte, lowest, unit)
    # (n_members, 4) int64: for each bundled feature, highest digit first,
    # (the bundle's start, the start of its lowest bin, its number of values, its unit)
    members: Array


def find_bundles(by_column: Array, starts: Array, sizes: Array, first_free: int) -> Bundles:
    """Bundle the features in the same way on all workers. Extra bins start at `first_free`."""
    workers = current()
    max_cells = min(BYTE_BINS, workers.place(by_column.shape[1])[1] // _ROWS_FOR_A_CELL)
    lowest = [
        int(column.min(initial=255)) if size <= max_cells // 2 + 1 and max_cells else 0
        for column, size in zip(by_column, sizes.tolist(), strict=True)
    ]
    lowest = np.min(workers.gather(lowest), axis=0).tolist()
    values = (sizes - np.array(lowest, np.int64)).tolist()
    groups: list[list[int]] = []
    cells = BYTE_BINS + 1
    for feature in sorted(range(len(values)), key=values.__getitem__):
        cells *= values[feature]
        if cells > max_cells:
            groups.append([])
            cells = values[feature]
        groups[-1].append(feature)

    bin_ranges, members = [], []
    digits = np.zeros((len(values), 3), np.int64)
    for byte, group in enumerate(groups):
        if len(group) == 1:
            digits[group[0]] = byte, 0, 1
            bin_ranges.append((starts[group[0]], sizes[group[0]]))
            continue
        unit = cells = math.prod(values[feature] for feature in group)
        for feature in group:
            unit //= values[feature]
            digits[feature] = byte, lowest[feature], unit
            members.append((first_free, starts[feature] + lowest[feature], values[feature], unit))
        bin_ranges.append((first_free, cells))
        first_free += cells
    byte_starts, byte_sizes = np.array(bin_ranges, np.int64).reshape(-1, 2).T
    member_rows = np.array(members, np.int64).reshape(-1, 4)
    return Bundles(np.pad(byte_starts, (0, 8)), byte_sizes.copy(), digits, member_rows)


@subroutine
def unbundle(members: Array, histogram: Array) -> None:
    """Sum each bundle's cells into its members' bins, folding away one digit at a time.

    histogram  (n_bins + 1, 2) int64, updated in place. The bundles' cells are left as scratch.
    """
    sums = flat(histogram)
    for member in range(len(members)):
        start, unit = U(2 * members[member, 0]), U(2 * members[member, 3])
        for value in range(members[member, 2]):
            g = h = 0
            at, folds = start + U(value) * unit, -S(value > 0)
            for cell in range(U(0), unit, U(2)):
                cell_g, cell_h = sums[at + cell], sums[at + cell + U(1)]
                g, h = g + cell_g, h + cell_h
                sums[start + cell] += cell_g & folds
                sums[start + cell + U(1)] += cell_h & folds
            target = U(2 * (members[member, 1] + value))
            sums[target], sums[target + U(1)] = g, h
