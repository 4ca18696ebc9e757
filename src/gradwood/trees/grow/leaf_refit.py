"""Set a finished tree's values from all the rows and outputs, whatever chose its splits."""

import numpy as np

from gradwood.runtime.arrays import Array, U
from gradwood.runtime.kernels.intrinsics import flat, stack_array
from gradwood.runtime.kernels.jit import kernel
from gradwood.runtime.kernels.vectors import load, store
from gradwood.runtime.threads import run_over_range
from gradwood.runtime.workers import Workers
from gradwood.trees.grow.phases.quantize import quantize
from gradwood.trees.grow.phases.split import weight_of
from gradwood.trees.tree import LEAF, Tree

_GRAIN = 100_000  # gradients that are worth a thread
_STRIP = 1024
_STRIP_PARTS = 2 * _STRIP


def refit_leaves(
    tree: Tree,
    leaves: Array,
    gradients: Array,
    scales: Array,
    bounds: Array,
    params: Array,
    workers: Workers,
    threads: int,
) -> Tree:
    """Return the tree with the values that gradients (width, n_rows, 2) give it. Set its covers.

    leaves  (n_rows,) float32: each row's node
    bounds  (n_nodes, 1 or more, 2) float64: the range of weights that constraints allow
    """
    (width, n_rows, _), n_nodes = gradients.shape, len(tree.nodes)

    def add_up(start: int, stop: int) -> Array:
        sums = np.zeros((width, n_nodes, 2), np.int64)
        _sum_by_leaf(gradients.view(np.uint64), scales, leaves, sums, start, stop)
        return sums

    sums, *others = run_over_range(add_up, n_rows, threads, _GRAIN // width + 1)
    for other in others:
        sums += other
    workers.add_up(sums)
    values, weights = (np.empty((n_nodes, width), np.float32) for _ in range(2))
    _fit_nodes(tree.nodes, sums, scales, bounds, params, values, weights)
    return tree._replace(values=values, weights=weights)


def add_values(tree: Tree, leaves: Array, margin: Array, threads: int) -> None:
    """Add each row's leaf to margins (width, n_rows)."""
    by_output = np.ascontiguousarray(tree.values.T)

    def add(start: int, stop: int) -> None:
        _add_values(by_output, leaves, margin, start, stop)

    run_over_range(add, len(leaves), threads, 2 * _GRAIN // len(margin) + 1)


@kernel
def _sum_by_leaf(
    gradients: Array, scales: Array, leaves: Array, sums: Array, start: int, stop: int
) -> None:
    nodes, integers = stack_array(_STRIP, np.uint32), stack_array(_STRIP_PARTS, np.int64)
    for first in range(start, stop, _STRIP):
        n_rows = U(min(_STRIP, stop - first))
        for i in range(n_rows):
            nodes[i] = np.int32(leaves[U(first) + i])
        for k in range(len(gradients)):
            pairs, g_scale, h_scale = flat(gradients[k])[first:], scales[k, 0], scales[k, 1]
            for i in range(n_rows):
                integers[U(2) * i], integers[U(2) * i + U(1)] = quantize(pairs[i], g_scale, h_scale)
            of_output = flat(sums[k])
            for i in range(n_rows):
                at = U(2) * nodes[i]
                store(of_output, at, load(of_output, at, 2) + load(integers, U(2) * i, 2))


@kernel
def _fit_nodes(
    nodes: Array,
    sums: Array,
    scales: Array,
    bounds: Array,
    params: Array,
    values: Array,
    weights: Array,
) -> None:
    """Children are numbered after their parent, so their sums are ready first."""
    for number in range(len(nodes) - 1, -1, -1):
        node, cover = nodes[number], 0.0
        for k in range(len(sums)):
            for part in range(2 if node.left != LEAF else 0):
                sums[k, number, part] = sums[k, node.left, part] + sums[k, node.right, part]
            g, h = sums[k, number, 0] / scales[k, 0], sums[k, number, 1] / scales[k, 1]
            allowed = bounds[number, min(k, bounds.shape[1] - 1)]
            weight = np.float32(weight_of(g, h, allowed[0], allowed[1], params[0]))
            weights[number, k], values[number, k] = weight, weight * np.float32(params[0].eta)
            cover += h
        node.cover = cover


@kernel
def _add_values(values: Array, leaves: Array, margin: Array, start: int, stop: int) -> None:
    for k in range(len(margin)):
        of_output, target = values[k], margin[k]
        for row in range(U(start), U(stop)):
            target[row] += of_output[np.uint32(np.int32(leaves[row]))]
