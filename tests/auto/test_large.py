"""Splits, samples and target means on rows that are read a span at a time."""

from dataclasses import replace
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

import gradwood as gw
from gradwood.auto.checks import data_checks
from gradwood.auto.data.baseline import baseline_of
from gradwood.auto.data.dataset import Rows
from gradwood.auto.options.settings import TrainSettings
from gradwood.auto.prepare import splits
from gradwood.auto.prepare.folds import make_folds, one_split
from gradwood.auto.train.features import target_encoding
from gradwood.matrix import row_view, shard
from gradwood.matrix.forms import to_dense, to_sparse
from gradwood.matrix.shard import RowShard
from gradwood.runtime.workers import current
from gradwood.tables import Label

N = 3000


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    monkeypatch.setattr(shard, "_SPAN_ROWS", 257)
    monkeypatch.setattr(row_view, "_BLOCK_CELLS", 1000)


def large(labels=None, x=None, **columns):
    """By default the one feature is the row's index."""
    x = np.arange(N, dtype=np.float32)[:, None] if x is None else x
    return Rows(
        x, np.zeros(N) if labels is None else labels, **columns, shard=RowShard.among(current(), N)
    )


def divided(rows, n_folds=1, classes=(), times=None):
    label = Label("y", "multiclass" if classes else "regression", classes)
    encoding = SimpleNamespace(label=label)
    rows = replace(rows, times=times)
    data = SimpleNamespace(rows=rows, encoding=encoding, time_column="t", group_column="g")
    return make_folds(data, n_folds, 0)


def indices(rows):
    return to_dense(rows.x)[:, 0].astype(int)


@pytest.mark.parametrize("form", [np.asarray, to_sparse])
@pytest.mark.parametrize("queries", [None, np.arange(N) // 7])
def test_a_sample_is_that_of_the_rows_in_memory(form, queries):
    x = np.random.default_rng(0).normal(size=(N, 3)).astype(np.float32)
    whole = Rows(form(x), np.arange(N, dtype=float), queries=queries)
    spread = replace(whole, shard=RowShard.among(current(), N))
    expected, found = whole.sample(100), spread.sample(100)
    assert not found.large
    np.testing.assert_array_equal(found.labels, expected.labels)
    np.testing.assert_array_equal(to_dense(found.x), x[found.labels.astype(int)])
    np.testing.assert_array_equal(spread.query_bounds(), whole.query_bounds())


def test_the_constant_guess_weighs_the_rows():
    rng = np.random.default_rng(0)
    labels, weights = rng.normal(size=N) * 1e9, rng.random(N)
    exact = sum(map(Fraction, labels * weights)) / sum(map(Fraction, weights))
    rows = large(labels, weights=weights)
    mean = baseline_of(Label("y", "regression"), rows, {}, 0).default
    assert mean == pytest.approx([float(exact)], rel=1e-12)
    median = np.quantile(labels, 0.5, weights=weights, method="inverted_cdf")
    assert baseline_of(Label("y", "quantile"), rows, {"quantile_alpha": [0.5]}, 0).default == [
        median
    ]


@pytest.mark.parametrize("n_folds", [1, 4])
@pytest.mark.parametrize("n_groups", [None, 8, 500])
def test_every_row_is_on_one_side_with_its_group(n_folds, n_groups):
    groups = n_groups and np.random.default_rng(0).integers(n_groups, size=N) * 2**50
    validation = divided(large(groups=groups), n_folds)
    assert len(validation.folds) == n_folds
    for fold in validation.folds:
        learnt, held = indices(fold.training), indices(fold.held_out)
        assert sorted([*learnt, *held]) == list(range(N))
        assert len(held) == pytest.approx(N / 5 if n_folds == 1 else N / 4, rel=0.4)
        assert groups is None or not set(groups[learnt]) & set(groups[held])
        np.testing.assert_array_equal(indices(validation.held_out)[fold.positions], held)


@pytest.mark.parametrize("n_folds", [1, 3])
def test_a_class_always_keeps_a_row_in_training(n_folds):
    labels = np.minimum(np.arange(N), 99.0)
    for fold in divided(large(labels), n_folds, tuple(range(100))).folds:
        assert len(set(fold.training.labels)) == 100


@pytest.mark.parametrize("seed", range(6))
def test_a_huge_group_is_never_the_one_held_out(seed):
    groups = np.maximum(np.arange(N) // 300, 8)
    assert splits.at_random(large(groups=groups), 200, seed, 0).tolist() == (groups == 9).tolist()


def test_one_group_cannot_be_split():
    with pytest.raises(gw.GradwoodError, match="makes just one group"):
        divided(large(groups=np.zeros(N, np.int64)), 3)


@pytest.mark.parametrize("grouped", [False, True])
def test_the_latest_rows_are_those_that_trying_every_moment_finds(grouped):
    rng = np.random.default_rng(0)
    times, groups = rng.integers(200, size=N).astype(float), rng.integers(900, size=N)
    ends = np.array([times[groups == it].max() for it in groups]) if grouped else times
    best = min(np.unique(ends)[1:], key=lambda moment: abs((ends >= moment).sum() - N / 5))
    validation = divided(large(groups=groups if grouped else None), times=times)
    np.testing.assert_array_equal(indices(validation.held_out), np.flatnonzero(ends >= best))


def test_too_many_held_out_rows_are_sampled_and_stay_out_of_training(monkeypatch):
    monkeypatch.setattr(splits, "MAX_HELD_OUT", 100)
    validation = divided(large(), times=np.arange(N) // 1000 * 1.0)
    assert indices(validation.training).tolist() == list(range(2000))
    assert len(validation.held_out) == 100 and indices(validation.held_out).min() >= 2000
    assert "100 of those 1,000 rows" in validation.description


@pytest.mark.parametrize("n_classes", [0, 4])
@pytest.mark.parametrize("grouped", [False, True])
def test_target_means_are_those_of_the_rows_in_memory(n_classes, grouped):
    rng = np.random.default_rng(0)
    x = rng.integers(60, size=(N, 2)).astype(np.float32)
    x[rng.random(x.shape) < 0.1] = np.nan
    labels = rng.integers(4, size=N) * 1.0 if n_classes else rng.normal(size=N)
    groups = rng.integers(300, size=N) if grouped else None
    spread = divided(large(labels, x, weights=rng.random(N), groups=groups), 3)

    def in_memory(rows):
        return rows.take(np.arange(len(rows)))

    folds = [replace(fold, training=in_memory(fold.training)) for fold in spread.folds]
    whole = replace(spread, folds=folds, training=in_memory(spread.training))
    schema = SimpleNamespace(features=[SimpleNamespace(categories=range(60), categorical=True)] * 2)
    encoding = SimpleNamespace(schema=schema, label=SimpleNamespace(classes=range(n_classes)))
    job = SimpleNamespace(validation=spread, encoding=encoding, settings=TrainSettings(), threads=1)
    chosen = target_encoding.choose_encoded(job)
    (tables, found), (same, expected) = (
        target_encoding.encode_folds(job, validation, chosen) for validation in (spread, whole)
    )
    assert [table.features for table in tables] == [(0,), (1,), (0, 1)]
    np.testing.assert_equal(list(map(vars, tables)), list(map(vars, same)))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(to_dense(ours.training.x), theirs.training.x)
        np.testing.assert_array_equal(ours.held_out.x, theirs.held_out.x)

    # Against plain NumPy: a held-out row's first mean comes from its fold's training rows.
    learnt, held = folds[1].training, found[1].held_out
    outcome = learnt.labels == 0 if n_classes else learnt.labels
    excess = learnt.weights * (outcome - np.average(outcome, weights=learnt.weights))
    for code, mean in held.x[:50, [0, 2]]:
        own = np.isnan(learnt.x[:, 0]) if np.isnan(code) else learnt.x[:, 0] == code
        assert mean == pytest.approx(excess[own].sum() / (learnt.weights[own].sum() + 5), abs=1e-6)


@pytest.mark.parametrize("form", [np.asarray, to_sparse])
def test_duplicates_are_counted_across_spans(form):
    x = np.random.default_rng(0).normal(size=(N + 100, 4)).astype(np.float32)
    x[N : N + 40] = x[np.arange(40) // 2 * 140]
    validation = one_split(large(x=form(x[:N])), Rows(form(x[N:]), np.zeros(100)), "")
    assert data_checks.shared_duplicates(validation.folds)[0].startswith("40 of the 100 held-out")
