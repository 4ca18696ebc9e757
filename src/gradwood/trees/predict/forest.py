"""A forest as flat arrays, and everything that can be predicted from it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gradwood.matrix.forms import Matrix
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.arrays import Array
from gradwood.runtime.threads import run_blocks
from gradwood.trees.predict import traverse
from gradwood.trees.predict.background_shap import explain_against
from gradwood.trees.predict.shap import TreeShap
from gradwood.trees.predict.simd import add_margins_simd
from gradwood.trees.predict.simd_plan import SimdPlan, plan_simd
from gradwood.trees.predict.traverse import NO_LEAVES, Destination, FlatTrees, add_tree, tree_leaves
from gradwood.trees.topology import starts_of
from gradwood.trees.tree import LEAF, NODE, Tree

__all__ = ["Forest", "add_tree", "compile_kernels", "tree_leaves"]

_MIN_SIMD_ROWS = 32
#: The SIMD plan is made, and its kernels are loaded, only once batches have taken about as long as
#: that does: in pairs of a row and a tree, this many for each node, and this many in all.
_WORK_PER_NODE, _WORK_BEFORE_PLANNING = 10, 4_000_000
#: Sparse rows are made dense, this many cells at a time, if there are trees enough to repay it.
_DENSE_CELLS, _COLUMNS_PER_TREE = 2**20, 40
#: Planning takes about 150 bytes a node, and half that for a category, so it goes by parts.
#: Each part ranks the features again, so a wide forest has larger ones.
_PART_NODES, _PART_NODES_PER_FEATURE = 400_000, 1_500


class _Part(NamedTuple):
    first: int
    last: int
    plan: SimdPlan | None


class Forest:
    """Trees ready for prediction. Its answers never change, and any number of threads may share it.

    Tree t adds `scales[t]` times its leaf to output `outputs[t]`, or to all outputs if its leaves
    are vectors. Columns that a matrix lacks read as missing. `begin` and `end` count trees.
    """

    def __init__(
        self,
        trees: Sequence[Tree],
        outputs: Sequence[int],
        n_outputs: int,
        n_features: int,
        scales: Sequence[float] | None = None,
    ) -> None:
        self.n_trees, self.n_outputs, self.n_features = len(trees), n_outputs, n_features
        self._flat = _join(trees, outputs, n_outputs, scales)
        self._batch_work = 0

    def add_margins(
        self, x: Matrix, out: Array, begin: int = 0, end: int | None = None, threads: int = 1
    ) -> None:
        """Add the trees, one by one in float32, to `out`: (n_rows, n_outputs), in either layout."""
        end = self._checked_end(begin, end)
        n_rows, n_columns = x.shape
        traverse.check_margin(out, n_rows * self.n_outputs)
        if n_rows == 1 and x.__class__ is np.ndarray:
            traverse.walk_row(x, self._flat, begin, end, out.ravel())
        elif isinstance(x, SparseRows) and n_columns <= _COLUMNS_PER_TREE * (end - begin):

            def add_block(start: int, stop: int) -> None:
                margins = out[start:stop].copy()
                self.add_margins(x.to_dense(start, stop), margins, begin, end)
                out[start:stop] = margins

            block = max(_DENSE_CELLS // max(n_columns, end - begin, 1), 1)
            run_blocks(add_block, n_rows, block, threads)
        else:
            steps: tuple[int, int] = (1, n_rows) if out.flags.fnc else (self.n_outputs, 1)
            target = Destination(out.ravel("K"), *steps)
            for first, last, plan in self._parts_for(x, begin, end):
                span = max(begin, first) - first, min(end, last) - first
                if span[0] >= span[1]:
                    continue
                if plan and plan.beats_traversal(*span):
                    add_margins_simd(x, plan, *span, target.margins, *steps, threads)
                else:
                    trees = self._flat, first + span[0], first + span[1]
                    traverse.walk_rows(x, *trees, target, threads)

    def row_adder(self) -> Callable[[Array, Array], None]:
        """Return `add_margins` for a (1, n) row and (n_outputs,) margins, with nothing checked.

        Both must be contiguous float32.
        """
        walk, flat, end = traverse.compiled_walk_one(), self._flat, self.n_trees
        return lambda row, margins: walk(row, flat, 0, end, margins)

    def leaves(self, x: Matrix, begin: int = 0, end: int | None = None, threads: int = 1) -> Array:
        """Return the node at which each row ends in each tree, as (n_rows, trees) int32."""
        return traverse.find_leaves(x, self._flat, begin, self._checked_end(begin, end), threads)

    def contributions(
        self,
        x: Matrix,
        begin: int = 0,
        end: int | None = None,
        threads: int = 1,
        approximate: bool = False,
    ) -> Array:
        """Return SHAP values, (n_rows, n_outputs, n_features + 1), with the trees' mean last."""
        end = self._checked_end(begin, end)
        return self._shap.explain(x, begin, end, threads, approximate, pairs=False)

    def contributions_against(
        self, x: Matrix, background: Matrix, begin: int, end: int | None, threads: int
    ) -> Array:
        """Return interventional SHAP values, shaped as `contributions` but with no mean."""
        trees = self._flat._replace(heads=self._flat.heads[begin : self._checked_end(begin, end)])
        out = np.zeros((x.shape[0], self.n_outputs, self.n_features + 1), np.float32)
        explain_against(trees, x, background, out, threads)
        return out

    def interactions(
        self,
        x: Matrix,
        begin: int = 0,
        end: int | None = None,
        threads: int = 1,
        approximate: bool = False,
    ) -> Array:
        """Return `contributions`, each spread over one more axis of n_features + 1.

        The approximate method knows no interactions, and fills only the diagonal.
        """
        end = self._checked_end(begin, end)
        return self._shap.explain(x, begin, end, threads, approximate, pairs=True)

    def _parts_for(self, x: Matrix, begin: int, end: int) -> list[_Part]:
        """Return the SIMD plans once they are worth making. Traversal gives the same bits."""
        if not isinstance(x, SparseRows) and len(x) >= _MIN_SIMD_ROWS:
            self._batch_work += x.shape[0] * (end - begin)
            if self._batch_work >= max(
                _WORK_BEFORE_PLANNING, _WORK_PER_NODE * len(self._flat.nodes)
            ):
                return self._parts
        return [_Part(begin, end, None)]

    @cached_property
    def _parts(self) -> list[_Part]:
        flat, roots = self._flat, self._flat.heads[:, 0]
        sizes = 1 + flat.values.shape[1] // 16 + flat.nodes["set_size"] // 2
        sizes = np.add.reduceat(sizes, roots, dtype=np.int64)
        limit = max(_PART_NODES, _PART_NODES_PER_FEATURE * self.n_features)
        firsts = np.unique(starts_of(sizes) // limit, return_index=True)[1]
        parts = []
        for first, last in pairwise([*firsts.tolist(), self.n_trees]):
            plan = plan_simd(flat._replace(heads=flat.heads[first:last]), self.n_outputs)
            is_useful = plan and plan.beats_traversal(0, last - first)
            parts.append(_Part(first, last, plan if is_useful else None))
        return parts

    @cached_property
    def _shap(self) -> TreeShap:
        return TreeShap(self._flat, self.n_outputs, self.n_features)

    def _checked_end(self, begin: int, end: int | None) -> int:
        end = self.n_trees if end is None else end
        if not 0 <= begin <= end <= self.n_trees:
            raise IndexError(f"Trees {begin} to {end} are not among the forest's {self.n_trees}.")
        return end


def compile_kernels() -> None:
    """Fill the cache with every kernel that prediction may use, even those of large batches."""
    nodes, values = np.zeros(1, NODE), np.zeros((1, 1), np.float32)
    nodes["left"] = LEAF
    trees = _join([Tree(nodes, values, values, NO_LEAVES)], [0], 1, None)
    for approximate in False, True:  # the approximate method also finds leaves
        TreeShap(trees, 1, 1).explain(values, 0, 1, 1, approximate, pairs=False)
    explain_against(trees, values, values, np.zeros((1, 1, 1), np.float32), 1)
    if plan := plan_simd(trees, 1):
        add_margins_simd(values, plan, 0, 1, np.zeros(1, np.float32), 1, 1, 1)


def _join(
    trees: Sequence[Tree], outputs: Sequence[int], n_outputs: int, scales: Sequence[float] | None
) -> FlatTrees:
    sizes = np.array([len(tree.nodes) for tree in trees], np.int32)
    set_sizes = np.array([len(tree.categories) for tree in trees], np.int32)
    roots = np.cumsum(sizes, dtype=np.int32) - sizes
    # As bytes, because NumPy takes microseconds to compare the types of each pair of records.
    nodes = np.frombuffer(bytearray().join(tree.nodes.tobytes() for tree in trees), NODE)
    shift = np.repeat(roots, sizes) * (nodes["left"] != LEAF)
    nodes["left"] += shift
    nodes["right"] += shift
    nodes["set_start"] += np.repeat(np.cumsum(set_sizes, dtype=np.int32) - set_sizes, sizes)

    width = max((tree.values.shape[1] for tree in trees), default=1)
    heads = np.stack([roots, np.array(outputs, np.int32)], axis=1)
    values = [tree.values for tree in trees]
    if width > 1:
        # A scalar tree among vector ones adds zero to the other outputs.
        for index, leaf_values in enumerate(values):
            if leaf_values.shape[1] == 1:
                values[index] = np.zeros((len(leaf_values), width), np.float32)
                values[index][:, outputs[index]] = leaf_values[:, 0]
        heads[:, 1] = 0
    if len(trees) and not 0 <= heads[:, 1].min() <= heads[:, 1].max() <= n_outputs - width:
        raise ValueError(f"A tree adds to an output beyond the forest's {n_outputs}.")
    joined = np.concatenate([np.empty((0, width), np.float32), *values])
    if scales is not None:
        with np.errstate(over="ignore", invalid="ignore"):
            joined *= np.repeat(np.array(scales, np.float32), sizes)[:, None]
    categories = np.concatenate([NO_LEAVES, *(tree.categories for tree in trees)])
    return traverse.flat_trees(nodes, joined, categories, heads)
