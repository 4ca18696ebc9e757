import numpy as np
import pytest

from gradwood.auto.data.dataset import Rows
from gradwood.auto.prepare import splits
from gradwood.matrix.forms import feature_values, take_rows, to_dense
from gradwood.matrix.sparse import SparseRows


def blank(n_rows, **columns):
    return Rows(np.zeros((n_rows, 1), np.float32), np.zeros(n_rows), **columns)


@pytest.mark.parametrize("seed", range(10))
def test_each_class_is_held_out_in_proportion_and_never_entirely(seed):
    rng = np.random.default_rng(seed)
    counts = np.array([1, 2, 3, *rng.integers(1, 300, 4)])
    labels = rng.permutation(np.repeat(np.arange(7), counts))
    held = splits.stratified(labels.astype(float), 0.2, seed, classes=True)
    held_counts = np.bincount(labels[held], minlength=7)
    assert (np.abs(held_counts - 0.2 * counts) <= 1.5).all()
    assert (held_counts < counts).all()


def test_the_seed_changes_the_split():
    labels = np.arange(200.0) % 2
    first, again, other = (splits.stratified(labels, 0.2, s, classes=True) for s in (0, 0, 1))
    assert (first == again).all()
    assert (first != other).sum() > 20


@pytest.mark.parametrize("seed", range(10))
def test_groups_stay_whole_and_most_rows_stay_in_training(seed):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(4), [500, 20, 30, 40]))
    held = splits.by_group(groups, rng.random(len(groups)), 0.2, seed)
    assert not set(groups[held]) & set(groups[~held])
    assert 0 < held.mean() < 0.5


def test_the_latest_rows_are_held_out_and_ties_stay_together():
    times = np.random.default_rng(0).integers(20, size=1000).astype(float)
    times[:30] = np.nan
    held = splits.latest(blank(1000), times, 200)
    assert times[held].min() > np.nanmax(times[~held])
    assert 0.15 < held.mean() < 0.25
    assert not splits.latest(blank(10), np.ones(10), 2).any()


def test_a_group_is_as_late_as_its_last_row():
    rows = blank(6, groups=np.array([0, 0, 1, 1, 2, 2]))
    held = splits.latest(rows, np.array([1, 9, 2, 3, 4, 5.0]), 1.8)
    assert held.tolist() == [True, True, False, False, False, False]


def test_sparse_rows_behave_as_dense_ones():
    rng = np.random.default_rng(0)
    x = np.where(rng.random((50, 6)) < 0.25, rng.normal(size=(50, 6)), np.nan).astype(np.float32)
    rows, columns = np.nonzero(~np.isnan(x))
    sparse = SparseRows(np.searchsorted(rows, np.arange(51)), columns, x[rows, columns], x.shape)
    positions = rng.integers(50, size=20)
    np.testing.assert_array_equal(to_dense(take_rows(sparse, positions)), x[positions])
    np.testing.assert_array_equal(take_rows(np.asfortranarray(x), positions), x[positions])
    np.testing.assert_array_equal(feature_values(sparse, 3), x[:, 3])


def test_a_sample_keeps_queries_whole():
    rows = Rows(np.zeros((700, 1), np.float32), np.zeros(700), queries=np.arange(700) // 7)
    assert set(np.diff(rows.sample(100).query_bounds())) == {7}


@pytest.mark.parametrize("seed", range(5))
def test_folds_share_out_each_class_but_keep_a_lone_row_in_training(seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(6), [1, 2, *rng.integers(3, 200, 4)]))
    fold_ids = splits.stratified_folds(labels.astype(float), 5, seed, classes=True)
    assert (fold_ids == -1).tolist() == (labels == 0).tolist()
    for label in range(1, 6):
        assert np.ptp(np.bincount(fold_ids[labels == label], minlength=5)) <= 1


def test_folds_keep_groups_whole_and_never_hold_out_a_huge_one():
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.repeat(np.arange(11), [500, *[20] * 10]))
    fold_ids = splits.group_folds(groups, rng.random(700), 5, 0)
    assert len(set(zip(groups, fold_ids, strict=True))) == 11
    assert np.bincount(fold_ids + 1).tolist() == [500, 40, 40, 40, 40, 40]
