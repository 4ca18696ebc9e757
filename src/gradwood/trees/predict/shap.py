"""SHAP values and interactions, exact and approximate.

For one leaf, let z[j] be the share of the cover that passes its path's splits on feature j, and
o[j] be 1 if the row passes them all, else 0. With f[j](t) = z[j] (1 - t) + o[j] t and the slope
s[j] = (o[j] - z[j]) / f[j], the leaf gives feature i its value times the integral over [0, 1] of
s[i] prod(f), and the pair (i, j) half that of s[i] s[j] prod(f). These are polynomials, of a degree
below the depth, which Gauss-Legendre quadrature integrates exactly on half as many points.

The product is carried down a tree and summed on the way up, and each edge is credited with the
change that it makes to its feature's slope. Every row takes the same steps, so they go as vectors.
"""

import numpy as np

from gradwood.matrix.forms import Matrix, take_rows
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.arrays import Array, U
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels.intrinsics import stack_array
from gradwood.runtime.kernels.jit import kernel
from gradwood.runtime.kernels.vectors import full, load, store, where
from gradwood.runtime.threads import run_blocks, stop_if_abandoned
from gradwood.trees.predict.traverse import FlatTrees, find_leaves, goes_right
from gradwood.trees.topology import ancestry, levels
from gradwood.trees.tree import LEAF

#: Rows that go through the trees together.
LANES = 16
#: Exact up to 128 features on one path. Beyond that the error is still far below float32's.
_MAX_POINTS = 64
#: Nodes that one call of the kernel may visit before it returns to Python, which handles Ctrl-C.
_LARGEST_JOB = 200_000

_NODE, _SLOT, _CHILDREN_DONE = range(3)
_Arrays = tuple[Array, ...]


class TreeShap:
    """A forest prepared for TreeSHAP. The features that it splits on are numbered as `slots`."""

    def __init__(self, trees: FlatTrees, n_outputs: int, n_features: int) -> None:
        self._trees, self._n_outputs, self._n_features = trees, n_outputs, n_features
        nodes, roots = trees.nodes, trees.heads[:, 0]
        splits = np.flatnonzero(nodes["left"] != LEAF)
        if ((nodes["cover"][roots] == 0) & (nodes["left"][roots] != LEAF)).any():
            raise GradwoodError(
                "SHAP values need each node's cover, which this model lacks (XGBoost 2 saved none "
                "for vector leaves). Train it again."
            )
        self._slots = np.zeros(len(nodes), np.int64)
        self._features, self._slots[splits] = np.unique(nodes["feature"][splits], False, True)
        self._parent, _, depth = ancestry(nodes["left"], nodes["right"])
        self._depth = int(depth.max(initial=0))

        cover = nodes["cover"].astype(np.float64)
        above = cover[self._parent]
        self._means = trees.values.astype(np.float64)
        with np.errstate(all="ignore"):
            self._shares = np.where(above != 0, cover / above, 0.5)
            for level in reversed(levels(depth, splits)):
                children = np.stack([nodes["left"][level], nodes["right"][level]])
                self._means[level] = (self._means[children] * self._shares[children, None]).sum(0)

        n_points = (min(self._depth, len(self._features)) + 1) // 2
        points, weights = np.polynomial.legendre.leggauss(min(max(n_points, 1), _MAX_POINTS))
        self._points, self._weights = (points + 1) / 2, weights / 2

    def explain(
        self, x: Matrix, begin: int, end: int, threads: int, approximate: bool, pairs: bool
    ) -> Array:
        """Return (n_rows, n_outputs, F + 1), with one more axis of F + 1 for `pairs`."""
        size = self._n_features + 1
        out = np.zeros((x.shape[0], self._n_outputs, *[size] * (1 + pairs)), np.float32)
        effects = np.einsum("rkii->rki", out) if pairs else out  # a view of the diagonals
        heads, width = self._trees.heads[begin:end], self._trees.values.shape[1]
        expected = np.zeros(self._n_outputs)
        np.add.at(expected, heads[:, 1:] + np.arange(width), self._means[heads[:, 0]])
        effects[:, :, -1] = expected
        if approximate:
            self._approximate(x, begin, end, threads, effects)
        else:
            self._exact(x, heads, threads, effects, out if pairs else None)
        return out

    def _exact(
        self, x: Matrix, heads: Array, threads: int, effects: Array, out: Array | None
    ) -> None:
        trees, features = self._trees, self._features
        width = trees.values.shape[1]
        # So many trees of the mean size make one call.
        step = max(1, _LARGEST_JOB * len(trees.heads) // (len(trees.nodes) * len(self._points) + 1))
        order = np.argsort(heads[:, 1], kind="stable")
        firsts, starts = np.unique(heads[order, 1], return_index=True)
        each = np.split(heads[order, 0], starts)[1:]
        tasks = [
            (first + column, column, [roots[at : at + step] for at in range(0, len(roots), step)])
            for first, roots in zip(firsts.tolist(), each, strict=True)
            for column in range(width)
        ]
        forest = *trees[:3], self._slots, self._shares, self._points
        diagonal = np.arange(len(features))

        def explain_block(start: int, stop: int) -> None:
            n_rows, n_levels = stop - start, self._depth + 1
            cells = columns_of(x, start, stop, features)
            path, reach = np.zeros((n_levels, 3), np.int64), np.ones(n_levels)
            follows = np.ones((2, n_levels, LANES))
            sums = np.zeros((3, n_levels, len(self._points), LANES))
            sums[0, 0] = self._weights[:, None]
            scratch = path, reach, follows[0], follows[1], sums[0], sums[1], sums[2]
            for output, column, batches in tasks:
                single = np.zeros((len(features), LANES))
                double = np.zeros((len(features), len(features), 0 if out is None else n_rows))
                for roots in batches:
                    stop_if_abandoned()
                    _add_exact(cells, forest, column, roots, scratch, (single, double))
                values = single[:, :n_rows]
                if out is not None:
                    double[diagonal, diagonal] = 0
                    double = (double + double.transpose(1, 0, 2)) / 2
                    out[start:stop, output, features[:, None], features] = double.transpose(2, 0, 1)
                    for shared in double:  # one by one: NumPy's order would vary with the shape
                        values -= shared
                effects[start:stop, output, features] = values.T

        run_blocks(explain_block, x.shape[0], LANES, threads)

    def _approximate(self, x: Matrix, begin: int, end: int, threads: int, effects: Array) -> None:
        trees, features = self._trees, self._features
        forest = trees.heads[begin:end], self._parent, self._slots, self._means

        def explain_block(start: int, stop: int) -> None:
            leaves = find_leaves(take_rows(x, np.arange(start, stop)), trees, begin, end, 1)
            values = np.zeros((stop - start, self._n_outputs, len(features)))
            _add_approximate(leaves, *forest, values)
            effects[start:stop, :, features] = values

        cost = max(end - begin, self._n_outputs * len(features), 1)
        run_blocks(explain_block, x.shape[0], max(_LARGEST_JOB // cost, 1), threads)


def columns_of(x: Matrix, start: int, stop: int, features: Array) -> Array:
    """Return the ascending `features` of up to LANES rows, as (len(features), LANES)."""
    cells = np.full((len(features), LANES), np.nan, np.float32)
    if not isinstance(x, SparseRows):
        present = features[: np.searchsorted(features, x.shape[1])]
        cells[: len(present), : stop - start] = x[start:stop, present].T
    elif len(features):
        entries = slice(x.starts[start], x.starts[stop])
        rows = np.repeat(np.arange(stop - start), np.diff(x.starts[start : stop + 1]))
        slots = np.searchsorted(features[:-1], x.columns[entries])
        used = features[slots] == x.columns[entries]
        cells[slots[used], rows[used]] = x.values[entries][used]
    return cells


@kernel
def _add_exact(
    cells: Array, forest: _Arrays, column: int, roots: Array, scratch: _Arrays, out: _Arrays
) -> None:
    """Add some trees' SHAP values for one column of their leaves to `single` (slots, LANES).

    Unless it is empty, `double` (slots, slots, rows) plus its transpose grows by twice their
    interactions. The scratch has an entry for each level of the current path, about the edge
    that leads to it:

    reach     z for the edge's feature, so far; 1 at the root
    follows   (levels, LANES) o likewise
    turns     (levels, LANES) 1 where the row leaves the level's node to the right, else 0
    products  (levels, points, LANES) prod(f) so far; the quadrature's weights at the root
    totals    (levels, points, LANES) value times prod(f), over the leaves finished below
    slopes    (levels, points, LANES) the change in s
    """
    (nodes, values, categories, slots, shares, points), (single, double) = forest, out
    path, reach, follows, turns, products, totals, slopes = scratch
    lanes = stack_array(LANES, np.float64)
    n_points = len(points)
    step = n_points * LANES
    for index in range(len(roots)):
        level = 0
        path[0, _NODE], path[0, _CHILDREN_DONE] = roots[index], 0
        while True:
            at, side = U(path[U(level), _NODE]), path[U(level), _CHILDREN_DONE]
            node = nodes[at]
            if node.left != LEAF and side < 2:
                slot, earlier = slots[at], 0
                for above in range(1, level + 1):
                    if path[U(above), _SLOT] == slot:
                        earlier = above
                before = load(follows, earlier * LANES, LANES)
                if side == 0:
                    for lane in range(LANES):
                        value = cells[U(slot), U(lane)]
                        turns[U(level), U(lane)] = goes_right(node, value, categories)
                now = where(load(turns, level * LANES, LANES) != 1 - side, before, 0.0)
                child = U(node.right if side else node.left)
                path[U(level), _CHILDREN_DONE] = side + 1
                level += 1
                path[U(level), _NODE], path[U(level), _SLOT] = child, slot
                path[U(level), _CHILDREN_DONE] = 0
                old, share = reach[U(earlier)], shares[child]
                new = reach[U(level)] = old * share
                store(follows, level * LANES, now)
                leaf = np.float64(values[child, U(column)]) if nodes[child].left == LEAF else 0.0
                did_follow, does_follow = before > 0.0, now > 0.0
                for point in range(n_points):
                    t, cell = points[U(point)], level * step + point * LANES
                    over_old, factor = 1 / (old * (1 - t) + t), new * (1 - t) + t
                    old_slope = (1 - old) * over_old
                    change = where(did_follow, new * (1 - t) * over_old, share)
                    change = where(does_follow, factor * over_old, change)
                    product = load(products, cell - step, LANES) * change
                    store(products, cell, product)
                    store(totals, cell, product * leaf)
                    slope = where(did_follow, -1 / (1 - t) - old_slope, 0.0)
                    store(slopes, cell, where(does_follow, (1 - new) / factor - old_slope, slope))
                continue
            if level == 0:
                break

            slot, first = path[U(level), _SLOT], level * step
            credit = load(single, slot * LANES, LANES)
            for cell in range(first, first + step, LANES):
                total = load(totals, cell, LANES)
                store(totals, cell - step, load(totals, cell - step, LANES) + total)
                credit = credit + total * load(slopes, cell, LANES)
            store(single, slot * LANES, credit)
            for above in range(1, level if double.shape[2] else 0):
                credit = full(LANES, 0.0)
                for cell in range(first, first + step, LANES):
                    other = load(slopes, cell - (level - above) * step, LANES)
                    credit = credit + load(totals, cell, LANES) * load(slopes, cell, LANES) * other
                store(lanes, 0, credit)
                other_slot = U(path[U(above), _SLOT])
                for lane in range(double.shape[2]):
                    double[U(slot), other_slot, U(lane)] += lanes[U(lane)]
            level -= 1


@kernel
def _add_approximate(
    leaves: Array, heads: Array, parent: Array, slots: Array, means: Array, values: Array
) -> None:
    """Credit each split on a row's path with the change that it makes to the expected value."""
    for tree in range(len(heads)):
        root, output = U(heads[tree, 0]), U(heads[tree, 1])
        for row in range(len(leaves)):
            node = root + U(leaves[row, tree])
            while node != root:
                above = U(parent[node])
                for column in range(means.shape[1]):
                    change = means[node, column] - means[above, column]
                    values[row, output + U(column), U(slots[above])] += change
                node = above
