"""A checksum of a matrix's values that is the same in any layout and however its rows are cut."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gradwood.matrix.forms import AnyMatrix, Matrix, blocks, cells_of
from gradwood.runtime.arrays import Array, U
from gradwood.runtime.counter_rng import mix
from gradwood.runtime.kernels.jit import inline, kernel

_BASE = np.uint64(0xD1342543DE82EF95)
_mix = inline(mix)


class Checksum(NamedTuple):
    """A polynomial in `_BASE` modulo 2**64, with the hash of each row for a coefficient."""

    value: int = 0
    n_rows: int = 0


def checksum_of(x: AnyMatrix) -> Checksum:
    """Return the checksum of the cells that are present."""
    return chained(_block_checksum(block) for _, block in blocks(x))


def _block_checksum(x: Matrix) -> Checksum:
    parts = cells_of(x)
    return Checksum(_hash_rows(parts[0].view(np.uint32), *parts[1:], x.shape[0]), x.shape[0])


def chained(parts: Iterable[Checksum]) -> Checksum:
    """Return the checksum of consecutive blocks of rows, from theirs."""
    value = n_rows = 0
    for part in parts:
        value = (value * pow(int(_BASE), part.n_rows, 2**64) + part.value) % 2**64
        n_rows += part.n_rows
    return Checksum(value, n_rows)


@kernel
def _hash_rows(
    bits: Array,
    starts: Array,
    columns: Array,
    row_step: int,
    column_step: int,
    n_columns: int,
    n_rows: int,
) -> int:
    total, sparse = U(0), len(starts) > 0
    for row in range(n_rows):
        total *= _BASE
        for j in range(starts[row + 1] - starts[row] if sparse else n_columns):
            at = U(starts[row] + j if sparse else row * row_step + j * column_step)
            cell, column = U(bits[at]), U(columns[at] if sparse else j)
            if cell & U(0x7FFFFFFF) <= U(0x7F800000):  # not NaN
                total += _mix(cell, column)
    return total
