"""The grower against a brute-force search that knows nothing of bins, integers or threads."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from trees.random_trees import as_sparse

from gradwood.runtime.counter_rng import key_for, uniforms
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import Workers
from gradwood.trees.binning import bundles
from gradwood.trees.binning.binned_matrix import BinnedMatrix, find_cuts
from gradwood.trees.grow import builder
from gradwood.trees.grow.gradient_sampling import sampled_by_gradient
from gradwood.trees.grow.grower import Grower
from gradwood.trees.grow.phases import state
from gradwood.trees.grow.settings import GrowthSettings


def make_table(seed, rows=300, columns=5, levels=7, missing=0.0, width=1):
    rng = np.random.default_rng(seed)
    x = rng.integers(levels, size=(rows, columns)).astype(np.float32)
    signal = np.sin(x @ rng.normal(size=(columns, width)) / levels * 3).T + (x[:, 0] % 3 == 1)
    gradients = np.stack(
        [signal + rng.normal(size=(width, rows)) - 0.3, rng.uniform(0.2, 1.5, (width, rows))], -1
    )
    x[rng.random(x.shape) < missing] = np.nan
    return x, gradients.astype(np.float32)


def grow(x, gradients, settings, categorical=(), threads=1, max_bin=256, seed=0):
    flags = np.isin(np.arange(x.shape[1]), categorical)
    binned = BinnedMatrix(x, find_cuts(x, max_bin, flags, None, threads), threads)
    grower = Grower(binned, len(gradients), len(gradients) > 1, threads)
    grower.gradients[:] = gradients
    (tree,) = grower.grow_round(settings, [[key_for(seed)]], True)
    np.testing.assert_array_equal(grower.gradients, gradients)
    return tree, grower.margin


def walk(tree, x):
    at = np.zeros(len(x), int)
    for index, node in enumerate(tree.nodes):
        if node["left"] >= 0:
            column = x[:, node["feature"]]
            codes = tree.categories[node["set_start"] :][: node["set_size"]]
            assert np.all(np.diff(codes) > 0)
            left = ~np.isin(column, codes) if len(codes) else column < node["threshold"]
            left = np.where(np.isnan(column), node["default_left"], left)
            at = np.where(at == index, np.where(left, node["left"], node["right"]), at)
    return at


def as_bytes(tree):
    return [part.tobytes() for part in tree]


def brute_force(x, gradients, s, categorical=()):
    """Return what the best tree adds to each row, trying every threshold and every set."""
    g, h = gradients[..., 0].astype(float), gradients[..., 1].astype(float)
    counted = np.ones(len(x), bool) if s.counted_rows is None else s.counted_rows

    def weigh(rows, low, high):
        G, H = g[:, rows].sum(1), h[:, rows].sum(1)
        w = -np.sign(G) * np.maximum(abs(G) - s.reg_alpha, 0) / (H + s.reg_lambda)
        w = np.clip(
            np.clip(w, -(s.max_delta_step or np.inf), s.max_delta_step or np.inf), low, high
        )
        return w, -(2 * G * w + (H + s.reg_lambda) * w * w + 2 * s.reg_alpha * abs(w)).sum()

    def sides(j, column):
        values, absent = np.unique(column[~np.isnan(column)]), np.isnan(column)
        if j in categorical:
            one_hot = len(np.unique(x[~np.isnan(x[:, j]), j])) < s.max_cat_to_onehot
            sizes = [1] if one_hot else range(1, len(values))
            lefts = [~np.isin(column, c) & ~absent for n in sizes for c in combinations(values, n)]
        else:
            lefts = [column < value for value in [*values, np.inf]]
        return [*lefts, *(left | absent for left in lefts)]

    def best_split(rows, path, low, high):
        best = (1e-6, None)
        if s.max_depth and len(path) == s.max_depth:
            return best
        for j in range(x.shape[1]):
            joined = {*path, j}
            if s.interactions and path and j not in path:  # noqa: SIM102
                if not any(joined <= set(group) for group in s.interactions):
                    continue
            sign = s.monotone[j] if s.monotone else 0
            for left in sides(j, x[rows, j]):
                a, b = rows[left], rows[~left]
                if min(h[:, a].sum(), h[:, b].sum()) / len(h) < max(s.min_child_weight, 1e-9):
                    continue
                if min(counted[a].sum(), counted[b].sum()) < s.min_data_in_leaf:
                    continue
                (wa, score_a), (wb, score_b) = weigh(a, low, high), weigh(b, low, high)
                gain = score_a + score_b - weigh(rows, low, high)[1]
                if gain > best[0] + 1e-9 and gain >= s.gamma and np.all(sign * (wb - wa) >= 0):
                    middle, below = (wa + wb) / 2, (*path, j)
                    lower, upper = ((low, middle), (middle, high))[:: sign or 1]
                    bounds = (lower, upper) if sign else ((low, high),) * 2
                    best = (gain, [(a, below, *bounds[0]), (b, below, *bounds[1])])
        return best

    root = (np.arange(len(x)), (), -np.inf, np.inf)
    leaves = [(root, *best_split(*root))]
    while len(leaves) != s.max_leaves and (
        ready := [i for i, leaf in enumerate(leaves) if leaf[2]]
    ):
        chosen = max(ready, key=lambda i: leaves[i][1]) if s.leafwise else ready[0]
        leaves += [(child, *best_split(*child)) for child in leaves.pop(chosen)[2]]
    out = np.zeros(g.shape)
    for (rows, _, low, high), _, _ in leaves:
        out[:, rows] = s.eta * weigh(rows, low, high)[0][:, None]
    return out


SETTINGS = {
    "plain": {},
    "regularised": {"reg_alpha": 1.5, "reg_lambda": 4.0, "min_child_weight": 9.0, "gamma": 1.0},
    "unregularised": {"reg_lambda": 0.0, "min_child_weight": 0.0},
    "clipped": {"max_delta_step": 0.9},
    "leafwise": {"leafwise": True, "max_leaves": 11, "max_depth": 0},
    "few leaves": {"max_leaves": 6},
    "monotone": {"monotone": (1, -1, 0, 1, 0)},
    "interactions": {"interactions": ((0, 1), (1, 2, 3))},
    "counted": {"min_data_in_leaf": 23},
    "counted leafwise": {"min_data_in_leaf": 17, "leafwise": True, "max_leaves": 9, "max_depth": 0},
    "counted monotone": {"min_data_in_leaf": 12, "monotone": (1, -1, 0, 1, 0), "reg_alpha": 0.5},
    "some counted": {"min_data_in_leaf": 14, "counted_rows": np.arange(300) % 3 > 0},
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize(("missing", "width"), [(0, 1), (0.2, 1), (0.1, 3)])
def test_trees_are_the_ones_brute_force_finds(name, missing, width):
    settings = GrowthSettings(**{"max_depth": 4, **SETTINGS[name]})
    x, gradients = make_table(len(name), missing=missing, width=width)
    tree, margin = grow(x, gradients, settings)
    assert len(tree.nodes) > 3
    np.testing.assert_allclose(margin, brute_force(x, gradients, settings), atol=1e-6)
    np.testing.assert_array_equal(margin, tree.values[walk(tree, x)].T)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("one_hot", "missing"), [(4, 0), (100, 0), (100, 0.2)])
def test_category_sets_are_the_best_of_all_subsets(seed, one_hot, missing):
    # Without regularisation, the best subset is a prefix of the categories sorted by weight.
    settings = GrowthSettings(
        max_depth=2, reg_lambda=0.0, min_child_weight=0.0, max_cat_to_onehot=one_hot
    )
    x, gradients = make_table(seed, columns=3, missing=missing)
    x *= 5
    tree, margin = grow(x, gradients, settings, categorical=(0, 1))
    assert len(tree.categories)
    np.testing.assert_allclose(margin, brute_force(x, gradients, settings, (0, 1)), atol=1e-6)
    np.testing.assert_array_equal(margin, tree.values[walk(tree, x)].T)


@pytest.mark.parametrize(("missing", "width"), [(0, 1), (0.2, 1), (0.2, 3)])
def test_one_hot_splits_and_drawn_thresholds_leave_enough_rows(missing, width):
    settings = GrowthSettings(max_depth=4, max_cat_to_onehot=100, min_data_in_leaf=25)
    x, gradients = make_table(0, columns=3, missing=missing, width=width)
    expected = brute_force(x, gradients, settings, (0, 1))
    for thresholds in (0, 7):
        tree, margin = grow(x, gradients, replace(settings, max_thresholds=thresholds), (0, 1))
        assert len(tree.categories)
        np.testing.assert_allclose(margin, expected, atol=1e-6)


@pytest.mark.parametrize("rows", [40, 20_000])
@pytest.mark.parametrize("categorical", [(), (0,)])
@pytest.mark.parametrize("form", [np.asarray, as_sparse])
def test_a_child_may_have_exactly_the_minimum_even_of_rows_without_gradients(
    rows, categorical, form
):
    x = (np.arange(rows, dtype=np.float32)[:, None] >= rows // 2) + np.float32(1)
    gradients = np.stack([x.T - 1.5, np.ones_like(x.T)], -1)
    gradients[:, ::2] = 0
    for minimum, nodes in (rows // 2, 3), (rows // 2 + 1, 1):
        tree, _ = grow(form(x), gradients, GrowthSettings(min_data_in_leaf=minimum), categorical)
        assert len(tree.nodes) == nodes


@pytest.mark.parametrize("width", [1, 3])
def test_counting_rows_changes_nothing_until_the_minimum_binds(width):
    x, gradients = make_table(0, rows=6000, levels=30, missing=0.1, width=width)
    counting = grow(x, gradients, GrowthSettings(min_data_in_leaf=1), (0, 1))[0]
    assert as_bytes(counting) == as_bytes(grow(x, gradients, GrowthSettings(), (0, 1))[0])


@pytest.mark.parametrize("by_gradient", [False, True])
def test_only_sampled_rows_count(by_gradient):
    x, gradients = make_table(1, rows=4000, levels=200, missing=0.1)
    gradients[..., 1], key, counted = 1, key_for(0), np.arange(4000) % 4 > 0
    settings = GrowthSettings(
        max_depth=0, subsample=0.5, gradient_sampling=by_gradient, min_data_in_leaf=9
    )
    if by_gradient:
        marks = np.empty(4000, np.uint32)
        with sampled_by_gradient(gradients, marks, 0.5, key, Workers()):
            kept = marks > 0
    else:
        kept = uniforms(np.uint64(int(key) >> 1), np.arange(4000)) < 0.5
    tree, _ = grow(x, gradients, replace(settings, counted_rows=counted))
    sizes = np.bincount(walk(tree, x), kept & counted, len(tree.nodes))
    assert sizes[tree.nodes["left"] < 0].min() == 9


@pytest.mark.parametrize("sign", [1, -1])
def test_a_set_comes_from_either_end_of_many_categories(sign):
    x = np.repeat(np.arange(1000, dtype=np.float32), 3)[:, None]
    gradients = np.ones((1, len(x), 2), np.float32)
    gradients[0, :, 0] = sign * (x[:, 0] % 100 == 7)
    tree, _ = grow(x, gradients, GrowthSettings(max_depth=1), categorical=(0,))
    assert tree.categories.tolist() == list(range(7, 1000, 100))


@pytest.mark.parametrize("missing", [0.3, 0.9])
def test_sparse_rows_give_the_dense_tree(missing):
    x, gradients = make_table(0, rows=3000, columns=12, levels=400, missing=missing)
    x[:, 3] = np.arange(len(x)) % 5
    x[:, 4] = np.nan
    dense = grow(x, gradients, GrowthSettings(), categorical=(1,))
    sparse = grow(as_sparse(x), gradients, GrowthSettings(), categorical=(1,))
    assert as_bytes(dense[0]) == as_bytes(sparse[0])
    np.testing.assert_array_equal(dense[1], sparse[1])


def test_more_than_256_bins():
    x, gradients = make_table(1, rows=700, columns=2, levels=400, missing=0.05)
    settings = GrowthSettings(max_depth=2)
    _, margin = grow(x, gradients, settings, max_bin=1024)
    np.testing.assert_allclose(margin, brute_force(x, gradients, settings), atol=1e-6)


@pytest.mark.parametrize("columns", [1, 3, 8, 14, 20, 32, 36, 52, 70])
@pytest.mark.parametrize("heavy_tail", [False, True])
def test_node_sums_hold_on_many_rows(columns, heavy_tail):
    x, gradients = make_table(2, rows=20_000, columns=columns, levels=300, missing=0.05)
    gradients[0, 0] *= 1e6 if heavy_tail else 1
    tree, margin = grow(x, gradients, GrowthSettings(max_depth=4, eta=1.0), threads=2)
    leaves = walk(tree, x)
    g, h = (np.bincount(leaves, gradients[0, :, part])[leaves] for part in range(2))
    np.testing.assert_allclose(margin[0], -g / (h + 1), atol=5e-5)
    np.testing.assert_allclose(tree.nodes["cover"][leaves], h, rtol=2e-5, atol=1e-3)


@pytest.mark.parametrize("min_rows", [0, 4])
@pytest.mark.parametrize("leafwise", [False, True])
def test_trees_do_not_depend_on_threads_shards_or_memory(leafwise, min_rows, monkeypatch):
    x, gradients = make_table(3, rows=20_000, columns=9, levels=300, missing=0.1)
    settings = GrowthSettings(
        max_depth=14,
        max_leaves=700,
        leafwise=leafwise,
        min_data_in_leaf=min_rows,
        subsample=0.7,
        colsample_bytree=0.9,
        colsample_bylevel=0.8,
        colsample_bynode=0.7,
    )
    tree, margin = grow(x, gradients, settings, (2,))
    assert len(tree.nodes) > 1023
    np.testing.assert_array_equal(margin, tree.values[walk(tree, x)].T)
    for threads in (2, 7):
        assert as_bytes(grow(x, gradients, settings, (2,), threads)[0]) == as_bytes(tree)
    monkeypatch.setattr(state, "_SHARD_ROWS", 900)
    monkeypatch.setattr(builder, "_STEPWISE_CELLS", 0)
    for memory in (0, 500_000):
        monkeypatch.setattr(state, "_HISTOGRAM_BYTES", memory)
        other, other_margin = grow(x, gradients, settings, (2,), 3)
        assert as_bytes(other) == as_bytes(tree)
        np.testing.assert_array_equal(other_margin, margin)


@pytest.mark.parametrize("by_gradient", [False, True])
def test_row_sampling_keeps_the_share_or_its_weight(by_gradient):
    x, gradients = make_table(4, rows=10_000)
    gradients[..., 1] = 1
    settings = GrowthSettings(subsample=0.3, gradient_sampling=by_gradient)
    covers = [grow(x, gradients, settings, seed=seed)[0].nodes["cover"][0] for seed in range(3)]
    assert len(set(covers)) == 3
    np.testing.assert_allclose(covers, 10_000 if by_gradient else 3000, rtol=0.07)


@pytest.mark.parametrize("rows", [63, 64, 65, 7680, 16_001])
@pytest.mark.parametrize("subsample", [0.3, 1.0])
@pytest.mark.parametrize("leaves", [1, 20, 256, 257])
@pytest.mark.parametrize("width", [1, 2])
def test_every_row_gets_its_leaf_by_scanning_or_partition(rows, subsample, leaves, width):
    x, gradients = make_table(rows, rows, levels=255, missing=0.1, width=width)
    settings = GrowthSettings(
        max_depth=0, max_leaves=leaves, min_child_weight=0, subsample=subsample
    )
    tree, margin = grow(x, gradients, settings)
    assert rows < 100 or len(tree.nodes) == 2 * leaves - 1
    np.testing.assert_array_equal(margin, tree.values[walk(tree, x)].T)


def test_cuts_after_empty_bins_never_win():
    """CSR features list only their occupied bins, and bytes with no missing values all."""
    x, gradients = make_table(0, 2000, levels=200)
    settings = GrowthSettings(max_depth=9, min_child_weight=0)
    binned = BinnedMatrix(x, find_cuts(x, 256, np.zeros(5, bool)))
    # Rows with no values and no gradients make every feature sparse, and change no sum.
    padded = np.concatenate([x, np.full((14_000, 5), np.nan, np.float32)])
    gradients = np.round(gradients * 16) / 16  # exact at any scale
    trees = []
    for matrix in binned, BinnedMatrix(as_sparse(padded), binned.cuts):
        grower = Grower(matrix, 1)
        grower.gradients[:, :2000] = gradients
        trees += grower.grow_round(settings, [[key_for(0)]], False)
    assert matrix.cells.features["in_csr"].all() and len(trees[0].nodes) > 50
    assert as_bytes(trees[0]) == as_bytes(trees[1])


def used_features(tree):
    return set(tree.nodes["feature"][tree.nodes["left"] >= 0].tolist())


def test_column_sampling_takes_the_floor_of_the_share_by_weight():
    x, gradients = make_table(5, rows=2000, columns=10)
    settings = GrowthSettings(colsample_bytree=0.39)
    draws = [used_features(grow(x, gradients, settings, seed=seed)[0]) for seed in range(20)]
    assert {len(draw) for draw in draws} == {3}
    assert set().union(*draws) == set(range(10))
    weighted = replace(settings, feature_weights=(0, 0, 1, 0, 5, 0, 0, 0, 0, 2))
    assert used_features(grow(x, gradients, weighted)[0]) == {2, 4, 9}


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_any_scale_of_weight_gives_the_same_leaves(scale):
    x, gradients = make_table(6)
    settings = GrowthSettings(max_depth=3, reg_lambda=0.0, min_child_weight=0.0)
    # Gains under 1e-6 are never taken, so tiny hessians go with ordinary gradients.
    scaled = gradients * np.float32([max(scale, 1), scale])
    expected = grow(x, gradients, settings)[1] / min(scale, 1)
    np.testing.assert_allclose(grow(x, scaled, settings)[1], expected, rtol=1e-4)


@pytest.mark.parametrize("shape", [(0, 3), (1, 3), (5, 0)])
def test_tables_with_nothing_to_split_give_one_leaf(shape):
    gradients = np.ones((1, shape[0], 2), np.float32)
    tree, _ = grow(np.ones(shape, np.float32), gradients, GrowthSettings(eta=1.0), threads=2)
    assert tree.values.tolist() == [[pytest.approx(-shape[0] / (shape[0] + 1))]]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_gradient_that_is_not_finite_is_named(bad):
    x, gradients = make_table(7)
    gradients[0, 41, 1] = bad
    with pytest.raises(GradwoodError, match="first at row 41"):
        grow(x, gradients, GrowthSettings())


@pytest.mark.parametrize("rows", [3000, 20_000])
def test_bundled_features_give_the_trees_of_separate_ones(rows, monkeypatch):
    x, gradients = make_table(8, rows=rows, columns=20, levels=60, missing=0.1)
    x %= np.arange(1, 21) // 3 + 1
    x[:, ::2], x[:, 7] = np.nan_to_num(x[:, ::2]), np.nan
    bundled = grow(x, gradients, GrowthSettings(), (10, 11), threads=3)[0]
    assert len(BinnedMatrix(x, find_cuts(x, 256, np.zeros(20, bool))).cells.bundles.sizes) <= 12
    monkeypatch.setattr(bundles, "_ROWS_FOR_A_CELL", 10**9)
    assert as_bytes(grow(x, gradients, GrowthSettings(), (10, 11))[0]) == as_bytes(bundled)


def test_a_round_is_the_same_when_threads_take_whole_classes():
    x, gradients = make_table(9, rows=2000, width=7)
    binned, results = BinnedMatrix(x, find_cuts(x, 256, np.zeros(5, bool))), []
    keys = [[key_for(output, copy) for copy in range(2)] for output in range(7)]
    for threads in (1, 3, 4):
        grower = Grower(binned, 7, threads=threads)
        grower.gradients[:] = gradients
        trees = grower.grow_round(GrowthSettings(subsample=0.8), keys, True)
        results.append((list(map(as_bytes, trees)), grower.margin.tobytes()))
    assert results[0] == results[1] == results[2] and len(results[0][0]) == 14


@pytest.mark.parametrize(("missing", "width"), [(0.0, 1), (0.2, 1), (0.2, 3)])
def test_enough_drawn_thresholds_are_all_of_them(missing, width):
    x, gradients = make_table(0, missing=missing, width=width)
    settings = GrowthSettings(max_depth=3)
    _, margin = grow(x, gradients, replace(settings, max_thresholds=7))
    np.testing.assert_allclose(margin, grow(x, gradients, settings)[1], atol=1e-6)


def test_drawn_thresholds_follow_the_key_and_not_the_threads():
    x, gradients = make_table(1, rows=9000, levels=200, missing=0.1)
    settings = GrowthSettings(max_depth=4, max_thresholds=2)
    tree, margin = grow(x, gradients, settings)
    assert as_bytes(tree) == as_bytes(grow(x, gradients, settings, threads=3)[0])
    assert as_bytes(tree) != as_bytes(grow(x, gradients, settings, seed=1)[0])
    leaves = walk(tree, x)
    np.testing.assert_array_equal(margin[0], tree.values[leaves, 0])
    g, h = (np.bincount(leaves, part)[leaves] for part in gradients[0].T)
    np.testing.assert_allclose(margin[0], -0.3 * g / (h + 1), atol=1e-4)


def test_one_drawn_threshold_falls_anywhere_in_the_range():
    x = np.arange(100, dtype=np.float32).reshape(-1, 1) % 10
    gradients = np.stack([x.T - 4.5, np.ones_like(x.T)], -1)
    settings = GrowthSettings(max_depth=1, max_thresholds=1)
    roots = [grow(x, gradients, settings, seed=seed)[0].nodes[0] for seed in range(80)]
    assert {int((x < root["threshold"]).sum()) for root in roots} == set(range(10, 100, 10))


def test_a_large_set_of_categories_is_the_low_side_of_the_best_threshold():
    rng = np.random.default_rng(10)
    x = np.arange(3000, dtype=np.float32)[:, None]
    gradients = np.stack([rng.normal(size=(1, 3000)), np.ones((1, 3000))], -1).astype(np.float32)
    settings = GrowthSettings(max_depth=1, max_cat_threshold=10**6)
    tree, margin = grow(x, gradients, settings, categorical=(0,))
    ranks = gradients[0, :, :1].argsort(0).argsort(0).astype(np.float32)
    np.testing.assert_allclose(margin, brute_force(ranks, gradients, settings), atol=1e-6)
    np.testing.assert_array_equal(margin, tree.values[walk(tree, x)].T)


def test_the_deepest_nodes_keep_no_histograms(monkeypatch):
    monkeypatch.setattr(state, "_MAX_BATCH", 4)
    x, gradients = make_table(0, rows=20_000, levels=30)
    grower = Grower(BinnedMatrix(x, find_cuts(x, 256, np.zeros(5, bool), None, 1)), 1)
    grower.gradients[:] = gradients
    (tree,) = grower.grow_round(GrowthSettings(max_depth=7), [[key_for(0)]], True)
    used = grower._builders[0].workspace.batch.histograms.any(axis=(1, 2, 3))
    assert len(tree.nodes) > 200  # so over 36 nodes of depth 6 were searched
    assert used.sum() <= 32 + 4  # their parents, and a batch
