"""The features of a DMatrix that is made from batches: their source, and bins that stand in."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

from gradwood.boost.model.tree_ensemble import TreeEnsemble, TreeRange
from gradwood.matrix.batches import Batches
from gradwood.matrix.checksum import Checksum, chained, checksum_of
from gradwood.matrix.forms import Matrix, blocks, to_host
from gradwood.runtime.arrays import Array
from gradwood.trees.binning.binned_matrix import Cuts
from gradwood.trees.predict.from_bins import BinnedRows
from gradwood.trees.tree import Tree


class BatchedRows(Batches):
    """The source is read again only for what the bins can't answer exactly."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        #: A source has one position, so threads that predict take turns.
        self.lock = threading.RLock()
        #: The bins that it is trained on.
        self.training_bins: BinnedRows | None = None
        self._reference_bins: BinnedRows | None = None
        self._checksum: Checksum | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return to_host, (to_host(self),)

    def __iter__(self) -> Iterator[Matrix]:
        parts = []
        for block in super().__iter__():
            if self._checksum is None:
                parts.append(checksum_of(block))
            yield block
        self._checksum = self._checksum or chained(parts)

    def checksum(self) -> Checksum:
        """Return the checksum of the values, which the first pass over them takes."""
        return self._checksum or checksum_of(self)

    def bin_with(self, cuts: Cuts, threads: int) -> BinnedRows:
        """Keep the bins of a training matrix's cuts, to evaluate its trees with."""
        with self.lock:
            bins = BinnedRows(cuts)
            bins.fill(self, threads)
            self._reference_bins = bins
            return bins

    def bins_for(self, trees: Sequence[Tree], cuts: Cuts | None, threads: int) -> BinnedRows | None:
        """Return bins that give these trees' answers. More trees are being grown on any `cuts`."""
        for kept in self.training_bins, self._reference_bins:
            if kept and kept.are_exact_for(trees):
                return kept
        if cuts is not None and len(cuts.categorical) == self.shape[1]:
            return self.bin_with(cuts, threads) if BinnedRows(cuts).are_exact_for(trees) else None
        return None


def add_to_batches(
    body: TreeEnsemble,
    x: BatchedRows,
    out: Array,
    span: TreeRange,
    cuts: Cuts | None,
    threads: int,
) -> None:
    """Add a span of the trees to (n_rows, n_outputs) margins, from bins if they are exact."""
    part = slice(*span)
    if not (trees := body.trees[part]):
        return
    if bins := x.bins_for(trees, cuts, threads):
        bins.add_margins(trees, body.outputs[part], body.scales and body.scales[part], out, threads)
        return
    forest = body.scorer(out.shape[1], x.shape[1], span)
    with x.lock:
        for rows, block in blocks(x):
            margins = out[rows].copy()
            forest.add_margins(block, margins, threads=threads)
            out[rows] = margins
