"""Walk trees over rows of which only the bins are kept.

The lower edge of a value's bin goes the same way as the value at any threshold that is an edge,
so trees grown on these cuts give exactly the answers that they give on the values.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gradwood.matrix.batches import Batches
from gradwood.matrix.forms import Matrix
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.arrays import Array, U
from gradwood.runtime.kernels.jit import kernel
from gradwood.runtime.threads import run_blocks
from gradwood.runtime.workers import Workers
from gradwood.trees.binning.binned_matrix import Columns, Cuts, bin_columns
from gradwood.trees.binning.sample import entry_keys
from gradwood.trees.predict.forest import Forest
from gradwood.trees.tree import LEAF, NODE, Tree

_BLOCK_CELLS = 1 << 18
_STRAY = np.dtype([("row", np.uint32), ("column", np.int32), ("value", np.float32)])


class Reduced:
    """A matrix as the bins of `cuts`. They are found by `fill`, unless training has found them."""

    def __init__(self, cuts: Cuts, columns: Columns | None = None) -> None:
        self.cuts, self._columns = cuts, columns
        # Another matrix's cuts have no bin for a value beyond their ends, or for a new category.
        self._strays = np.empty(0, _STRAY)

    @cached_property
    def _edge_keys(self) -> Array:
        owners = np.repeat(np.arange(len(self.cuts.categorical)), np.diff(self.cuts.starts))
        return np.append(entry_keys(owners, self.cuts.edges), np.iinfo(np.int64).max)

    def _are_edges(self, features: Array, values: Array) -> Array:
        keys = entry_keys(features, values)
        return self._edge_keys[np.searchsorted(self._edge_keys, keys)] == keys

    def fill(self, x: Batches, threads: int) -> None:
        """Bin the rows, without the other workers."""
        edges, starts, categorical = self.cuts
        lowest, highest, strays = edges[starts[:-1]], edges[starts[1:] - 1], [self._strays]

        def keep_strays(block: Matrix, first: int) -> None:
            if isinstance(block, SparseRows):
                columns, values = block.columns, block.values
            else:
                columns, values = np.arange(x.shape[1]), block
            stray = (values < lowest[columns]) | (values >= highest[columns])
            if (coded := categorical[columns]).any():
                codes = values[..., coded]
                stray[..., coded] |= ~self._are_edges(columns[coded], codes) & ~np.isnan(codes)
            if not stray.any():
                return
            at = np.nonzero(stray)
            found = np.empty(len(at[0]), _STRAY)
            found["row"] = first + (
                block.rows_of(at[0]) if isinstance(block, SparseRows) else at[0]
            )
            found["column"], found["value"] = columns[at[-1]], values[at]
            strays.append(found)

        self._columns = bin_columns(x, self.cuts, threads, Workers(), keep_strays)
        self._strays = np.concatenate(strays)

    def serves(self, trees: Sequence[Tree]) -> bool:
        """Return whether the bins tell which way every row goes at every split."""
        splits, categorical = _splits(trees), self.cuts.categorical
        splits = splits[splits["feature"] < len(categorical)]  # the others are missing throughout
        splits = splits[~categorical[splits["feature"]]]
        at_edges = self._are_edges(splits["feature"], splits["threshold"])
        return bool(at_edges.all()) and not splits["set_size"].any()

    def add_margins(
        self,
        trees: Sequence[Tree],
        outputs: Sequence[int],
        scales: Sequence[float] | None,
        out: Array,
        threads: int,
    ) -> None:
        """Add trees that it `serves` to (n_rows, n_outputs) margins, as a Forest would."""
        assert self._columns is not None
        features, edges, by_column, row_starts, entries = self._columns
        used = np.unique(_splits(trees)["feature"])
        renumbered = [tree._replace(nodes=tree.nodes.copy()) for tree in trees]
        for tree in renumbered:
            tree.nodes["feature"] = np.searchsorted(used, tree.nodes["feature"])
        forest = Forest(renumbered, outputs, out.shape[1], len(used) + 1, scales)
        used = used[used < len(features)]
        slots = np.full(len(features), len(used), np.int32)  # a spare one takes all the others
        slots[used] = np.arange(len(used))
        values = np.roll(edges, 1)
        values[features["start"]] = np.nan
        stored = features[used], values, np.repeat(slots, features["size"]), by_column
        stray_rows = np.ascontiguousarray(self._strays["row"])

        def add_block(start: int, stop: int) -> None:
            x = np.empty((len(used) + 1, stop - start), np.float32)
            _lower_edges(*stored, row_starts, entries, start, x)
            bounds = stray_rows.searchsorted(np.array([start, stop], np.uint32))
            strays = self._strays[bounds[0] : bounds[1]]
            x[slots[strays["column"]], strays["row"] - start] = strays["value"]
            x[-1] = np.nan
            margins = out[start:stop].copy(order="K")
            forest.add_margins(x.T, margins)
            out[start:stop] = margins

        # An odd number of cache lines, so that the columns don't compete for the same sets.
        run_blocks(add_block, len(out), 16 * (_BLOCK_CELLS // 16 // (len(used) + 1) | 1), threads)


def _splits(trees: Sequence[Tree]) -> Array:
    nodes = np.frombuffer(b"".join(tree.nodes.tobytes() for tree in trees), NODE)
    return nodes[nodes["left"] != LEAF]


@kernel
def _lower_edges(
    features: Array,
    values: Array,
    slots: Array,
    by_column: Array,
    row_starts: Array,
    entries: Array,
    start: int,
    out: Array,
) -> None:
    """Fill out[j, i] for features[j] and row start + i. `values` and `slots` are for each bin."""
    size, any_listed = U(out.shape[1]), False
    for j in range(len(features)):
        feature, target = features[j], out[j]
        if feature.listed:
            any_listed = True
            for i in range(size):
                target[i] = np.nan
        else:
            column, own = by_column[feature.place], values[feature.start :]
            for i in range(size):
                target[i] = own[column[U(start) + i]]
    for row in range(out.shape[1] if any_listed else 0):
        for at in range(row_starts[start + row], row_starts[start + row + 1]):
            out[slots[entries[at]], row] = values[entries[at]]
