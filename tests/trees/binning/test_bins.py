import numpy as np
import pytest
from trees.random_trees import as_sparse

from gradwood.trees.binning import edges as cuts_module
from gradwood.trees.binning.binned_matrix import BinnedMatrix, find_cuts


def cut(x, max_bin=256, weights=None, threads=1):
    return find_cuts(x, max_bin, np.zeros(x.shape[1], bool), weights, threads)


def counts(column, thresholds, weights=None):
    return np.bincount(np.searchsorted(thresholds, column, side="right"), weights)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("sample_rows", [100_000, 1000])
def test_bins_match_searchsorted(order, sample_rows, monkeypatch):
    monkeypatch.setattr(cuts_module, "_SAMPLE_ROWS", sample_rows)
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(20_000, 11)) * 10.0 ** np.arange(-1, 10)).round().astype("f4", order)
    x[rng.random(x.shape) < 0.1] = np.nan
    x[:, 5] = np.nan
    cuts = cut(x, threads=3)
    cells = BinnedMatrix(x, cuts, threads=3).columns
    for j, column in enumerate(x.T):
        expected = np.searchsorted(cuts.thresholds(j), column, side="right") + 1
        np.testing.assert_array_equal(cells.by_column[j], np.where(np.isnan(column), 0, expected))
    np.testing.assert_array_equal(cuts.edges, cut(np.ascontiguousarray(x)).edges)


@pytest.mark.parametrize("levels", [1, 2, 15, 16, 17, 18, 240, 241, 255, 256, 700])
def test_dense_rows_get_the_bins_of_searchsorted_for_any_number_of_edges(levels):
    cuts = cut(np.arange(levels, dtype=np.float32)[:, None], max_bin=1024)
    column = np.float32([-3e38, *np.arange(-1, levels + 1, 0.5), 3e38, np.nan])
    cells = BinnedMatrix(column[:, None], cuts).columns
    expected = np.searchsorted(cuts.thresholds(0)[:-1], column[:-1], side="right") + 1
    found = cells.by_column[0] if levels < 256 else cells.entries
    np.testing.assert_array_equal(found, [*expected, 0])


@pytest.mark.parametrize("max_bin", [256, 1024])
def test_sparse_rows_get_the_bins_of_searchsorted(max_bin):
    rng = np.random.default_rng(3)
    x = rng.integers(600, size=(3000, 4)).astype(np.float32)
    x[rng.random(x.shape) < [0.2, 0.95, 1, 0.9]] = np.nan
    cuts = cut(as_sparse(x), max_bin)
    features, _, by_column, row_starts, entries = BinnedMatrix(as_sparse(x), cuts).columns
    assert features["in_csr"].tolist() == [max_bin > 256, True, True, True]

    found = np.zeros(x.shape, int)
    found[:, features["in_csr"] == 0] = by_column.T
    owners = np.searchsorted(cuts.starts, entries, side="right") - 1
    found[np.repeat(np.arange(len(x)), np.diff(row_starts)), owners] = entries - cuts.starts[owners]
    for j, column in enumerate(x.T):
        expected = np.searchsorted(cuts.thresholds(j), column, side="right") + 1
        np.testing.assert_array_equal(found[:, j], np.where(np.isnan(column), 0, expected))


def test_a_rare_value_gets_a_bin_though_the_sample_missed_it(monkeypatch):
    monkeypatch.setattr(cuts_module, "_SAMPLE_ROWS", 10)
    x = np.tile(np.float32([[0, np.nan], [2, np.nan]]), (20_000, 1))
    x[12_345] = 1
    cuts = cut(x, max_bin=8)
    assert cuts.thresholds(0)[:-1].tolist() == [1, 2]
    assert len(cuts.thresholds(1)) == 1


def test_bins_hold_equal_weight():
    rng = np.random.default_rng(1)
    x = rng.lognormal(size=(30_000, 1)).astype(np.float32)
    for weights in (None, np.sqrt(x[:, 0])):
        held = counts(x[:, 0], cut(x, 32, weights).thresholds(0), weights)
        assert len(held) == 32
        np.testing.assert_allclose(held, held.mean(), rtol=0.02)


def test_a_common_value_does_not_use_up_the_bins():
    x = np.random.default_rng(2).normal(size=(20_000, 1)).astype(np.float32)
    x[2000:] = 0
    assert len(cut(x, 64).thresholds(0)) >= 62


def test_values_at_the_float32_limits_stay_below_the_last_edge():
    limit = np.finfo(np.float32).max
    x = np.float32([[-limit], [-0.0], [0.0], [limit]])
    assert counts(x[:, 0], cut(x).thresholds(0)).tolist() == [1, 2, 1]


def test_rows_of_no_weight_give_no_edge_but_stay_inside_the_outer_ones():
    x = np.float32([[0], [1], [1], [2], [3], [90]])
    edges = cut(x, weights=np.float32([0, 1, 1, 0, 1, 0])).edges
    assert edges[:2].tolist() == [0, 3] and len(edges) == 3 and edges[2] > 90


def prices(n_rows, seed):
    """Half of these amounts are one of 20 favourites, which include the least and the greatest."""
    rng = np.random.default_rng(seed)
    amounts = rng.lognormal(size=n_rows).round(2).clip(0.1, 9)
    favourites = rng.choice([0.1, 0.99, 1, 9, *np.arange(1.25, 5.1, 0.25)], n_rows)
    return np.where(rng.random(n_rows) < 0.5, favourites, amounts).astype(np.float32)[:, None]


@pytest.mark.parametrize("max_bin", [100, 160, 256])
@pytest.mark.parametrize("form", [np.asarray, as_sparse])
def test_a_frequent_value_has_a_bin_to_itself(max_bin, form):
    x = prices(30_000, max_bin)
    values, repeats = np.unique(x, return_counts=True)
    held = counts(x[:, 0], thresholds := cut(form(x), max_bin).thresholds(0))
    assert max_bin - 2 <= len(held) <= max_bin
    frequent = repeats > len(x) / 50
    own_bins = np.searchsorted(thresholds, values[frequent], side="right")
    assert frequent.sum() == 20 and held[own_bins].tolist() == repeats[frequent].tolist()
    assert np.delete(held, own_bins).max() < 2 * repeats[~frequent].sum() / (max_bin - 40)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("max_bin", [2, 3, 37, 255])
def test_without_frequent_values_the_edges_are_at_quantiles(max_bin, weighted):
    rng = np.random.default_rng(max_bin)
    values = np.arange(5001, dtype=np.float32)
    weights = rng.integers(1, 9, len(values)).astype(np.float32) if weighted else None
    mass = np.ones(len(values)) if weights is None else weights.astype(float)
    middles = (np.cumsum(mass) - mass / 2) * max_bin
    expected = values[np.searchsorted(middles, np.arange(1, max_bin) * mass.sum(), side="right")]
    found = cut(values[:, None], max_bin, weights).thresholds(0)
    np.testing.assert_array_equal(found[:-1], expected)


@pytest.mark.parametrize("max_bin", [2, 5, 64])
def test_a_weight_makes_a_value_as_frequent_as_repeats_do(max_bin):
    x = prices(30_000, 0)
    values, repeats = np.unique(x, return_counts=True)
    weighted = cut(values[:, None], max_bin, repeats.astype(np.float32))
    np.testing.assert_array_equal(weighted.edges, cut(x, max_bin).edges)
