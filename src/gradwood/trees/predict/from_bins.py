"""Predict rows of which only the bins are kept.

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
from gradwood.trees.binning.binned_matrix import BinColumns, Cuts, bin_columns
from gradwood.trees.binning.sample import entry_keys
from gradwood.trees.predict.forest import Forest
from gradwood.trees.tree import LEAF, NODE, Tree

_BLOCK_CELLS = 1 << 18
_OUTLIER = np.dtype([("row", np.uint32), ("column", np.int32), ("value", np.float32)])


class BinnedRows:
    """A matrix as the bins of `cuts`. They are found by `fill`, unless training has found them."""

    def __init__(self, cuts: Cuts, columns: BinColumns | None = None) -> None:
        self.cuts, self._columns = cuts, columns
        # Another matrix's cuts have no bin for a value beyond their ends, or for a new category.
        self._outliers = np.empty(0, _OUTLIER)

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
        lowest, highest, outliers = edges[starts[:-1]], edges[starts[1:] - 1], [self._outliers]

        def keep_outliers(block: Matrix, first: int) -> None:
            if isinstance(block, SparseRows):
                columns, values = block.columns, block.values
            else:
                columns, values = np.arange(x.shape[1]), block
            outside = (values < lowest[columns]) | (values >= highest[columns])
            if (coded := categorical[columns]).any():
                codes = values[..., coded]
                outside[..., coded] |= ~self._are_edges(columns[coded], codes) & ~np.isnan(codes)
            if not outside.any():
                return
            at = np.nonzero(outside)
            cells = np.empty(len(at[0]), _OUTLIER)
            rows = block.rows_of(at[0]) if isinstance(block, SparseRows) else at[0]
            cells["row"], cells["column"] = first + rows, columns[at[-1]]
            cells["value"] = values[at]
            outliers.append(cells)

        self._columns = bin_columns(x, self.cuts, threads, Workers(), keep_outliers)
        self._outliers = np.concatenate(outliers)

    def are_exact_for(self, trees: Sequence[Tree]) -> bool:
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
        """Add trees for which the bins are exact to (n_rows, n_outputs) margins."""
        assert self._columns is not None
        features, edges = self._columns.features, self._columns.edges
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
        columns = self._columns._replace(features=features[used], edges=values)
        bin_slots = np.repeat(slots, features["size"])
        outlier_rows = np.ascontiguousarray(self._outliers["row"])

        def add_block(start: int, stop: int) -> None:
            x = np.empty((len(used) + 1, stop - start), np.float32)
            _lower_edges(columns, bin_slots, start, x)
            bounds = outlier_rows.searchsorted(np.array([start, stop], np.uint32))
            outliers = self._outliers[bounds[0] : bounds[1]]
            x[slots[outliers["column"]], outliers["row"] - start] = outliers["value"]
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
def _lower_edges(columns: BinColumns, slots: Array, start: int, out: Array) -> None:
    """Fill out[j, i] for features[j] and row start + i. Each bin has a lower edge and a slot."""
    features, values, by_column, row_starts, entries = columns
    size, any_csr = U(out.shape[1]), False
    for j in range(len(features)):
        feature, target = features[j], out[j]
        if feature.in_csr:
            any_csr = True
            for i in range(size):
                target[i] = np.nan
        else:
            column, lower = by_column[feature.position], values[feature.start :]
            for i in range(size):
                target[i] = lower[column[U(start) + i]]
    for row in range(out.shape[1] if any_csr else 0):
        for at in range(row_starts[start + row], row_starts[start + row + 1]):
            out[slots[entries[at]], row] = values[entries[at]]
