"""Splits from a sample or a projection, and leaves from all rows, against plain NumPy."""

from dataclasses import replace

import numpy as np
import pytest
from trees.grow.test_grower import as_bytes, grow, make_table, walk

from gradwood.runtime.counter_rng import key_for
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.grow import gradient_sampling, gradient_scales, leaf_refit, projection
from gradwood.trees.grow.settings import GrowthSettings

REFIT = GrowthSettings(refit_leaves=True, max_depth=5)
VARIANTS = [
    {"subsample": 0.3},
    {"subsample": 0.2, "gradient_sampling": True},
    {"split_projections": 1},
    {"split_projections": 2, "subsample": 0.5, "gradient_sampling": True},
    {"split_projections": 1, "max_depth": 11, "min_child_weight": 0, "reg_alpha": 0.1},
    {"subsample": 0.5, "max_delta_step": 0.2, "leafwise": True, "max_leaves": 20},
]


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize("changes", VARIANTS)
def test_every_node_has_the_newton_step_of_all_its_rows(changes, width):
    x, gradients = make_table(width, rows=5000, levels=40, missing=0.1, width=width)
    settings = replace(REFIT, **changes)
    tree, margin = grow(x, gradients, settings, categorical=(1,))
    leaves, nodes = walk(tree, x), tree.nodes
    sums = np.zeros((len(nodes), width, 2))
    np.add.at(sums, leaves, gradients.transpose(1, 0, 2))
    for node in np.flatnonzero(nodes["left"] >= 0)[::-1]:
        sums[node] = sums[nodes["left"][node]] + sums[nodes["right"][node]]
    g, h = sums[..., 0], sums[..., 1]
    weights = -np.sign(g) * np.maximum(abs(g) - settings.reg_alpha, 0) / (h + 1)
    if settings.max_delta_step:
        weights = weights.clip(-settings.max_delta_step, settings.max_delta_step)
    assert len(nodes) > 20
    np.testing.assert_allclose(tree.values, settings.eta * weights, atol=1e-6)
    np.testing.assert_allclose(nodes["cover"], h.sum(axis=1), rtol=1e-6)
    np.testing.assert_array_equal(margin, tree.values[leaves].T)


def splits(tree):
    return tree.nodes[["left", "feature", "threshold", "default_left"]].tolist()


@pytest.mark.parametrize("changes", VARIANTS[:2])
def test_the_splits_are_those_of_the_plain_sample(changes):
    x, gradients = make_table(0, rows=5000, levels=40, missing=0.1)
    settings = replace(REFIT, **changes)
    plain, _ = grow(x, gradients, replace(settings, refit_leaves=False))
    assert splits(grow(x, gradients, settings)[0]) == splits(plain)


def test_the_splits_are_those_of_the_projected_gradients():
    x, gradients = make_table(0, rows=2000, levels=40, width=6)
    (weights,) = projection.directions(6, 1, key_for(0))
    projected = np.zeros((1, 2000, 2), np.float32)
    for weight, pairs in zip(weights, gradients, strict=True):
        projected += pairs * [weight, weight * weight]
    shared, _ = grow(x, gradients, replace(REFIT, split_projections=1))
    assert splits(shared) == splits(grow(x, projected, replace(REFIT, refit_leaves=False))[0])


def test_outputs_that_move_together_do_not_cancel():
    x, gradients = make_table(0, rows=2000)
    for seed in range(5):
        settings = replace(REFIT, split_projections=1)
        assert len(grow(x, gradients.repeat(4, axis=0), settings, seed=seed)[0].nodes) > 10


@pytest.mark.parametrize("changes", VARIANTS)
def test_threads_give_the_same_bytes(changes, monkeypatch):
    for module in gradient_sampling, gradient_scales, leaf_refit, projection:
        monkeypatch.setattr(module, "_GRAIN", 1500)
    x, gradients = make_table(2, rows=7001, levels=100, width=3)
    results = [grow(x, gradients, replace(REFIT, **changes), threads=n) for n in (1, 2, 3)]
    for tree, margin in results[1:]:
        assert as_bytes(tree) == as_bytes(results[0][0])
        np.testing.assert_array_equal(margin, results[0][1])


@pytest.mark.parametrize("seed", range(5))
def test_refitted_leaves_keep_to_a_constraint(seed):
    x, gradients = make_table(seed, rows=600, columns=2, levels=25)
    settings = replace(REFIT, subsample=0.2, max_depth=7, min_child_weight=0, monotone=(1, -1))
    tree, _ = grow(x, gradients, settings)
    grid = np.indices((25, 25), np.float32).reshape(2, -1).T
    values = tree.values[walk(tree, grid)].reshape(25, 25)
    assert np.ptp(values) > 0
    assert np.diff(values, axis=0).min() >= 0 >= np.diff(values, axis=1).max()


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_gradient_that_is_not_finite_is_named_even_outside_the_sample(bad):
    x, gradients = make_table(0, width=3)
    gradients[2, 17, 1] = bad
    with pytest.raises(GradwoodError, match=r"1 of 300 rows \(first at row 17\)"):
        grow(x, gradients, replace(REFIT, subsample=0.01, split_projections=1))
