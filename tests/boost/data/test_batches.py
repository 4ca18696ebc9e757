import pickle

import numpy as np
import pytest
from boost.divided_tables import CATEGORICAL, SAMPLING, TYPES, batched, in_form, table
from numpy.testing import assert_array_equal

import gradwood as gw
from gradwood.boost.data.dmatrix import dataset_of
from gradwood.matrix.batches import Batches
from gradwood.runtime import scratch
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.binning import edges as cuts_module
from gradwood.trees.binning import sample
from gradwood.trees.binning.binned_matrix import BinnedMatrix, find_cuts

X, Y, WEIGHTS = table()
forms = pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(cuts_module, "_SAMPLE_ROWS", 1)


def matrix(x, y=Y, **fields):
    return gw.DMatrix(x, y, feature_types=TYPES, **fields)


def trained(data, rounds=4, learner=None, **params):
    learner = learner or gw.Learner(SAMPLING | params)
    for number in range(rounds):
        learner.update_one_iter(number, data)
    return learner


@forms
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("size", [13, 1000, 2999, 3000])
def test_bins_and_trees_are_those_of_the_whole(size, weights, sparse):
    ours, theirs = batched(X, size, sparse), in_form(X, sparse)
    cuts, expected = (find_cuts(x, 16, CATEGORICAL, weights, 2) for x in (ours, theirs))
    np.testing.assert_equal(cuts, expected)
    np.testing.assert_equal(BinnedMatrix(ours, cuts).cells, BinnedMatrix(theirs, cuts).cells)

    with scratch.limited(0):
        data = matrix(ours, weight=weights)
        model = trained(data).save_raw()
        inner = dataset_of(data)
        cells = inner.bins.binned(inner.features, inner.labels, 16, 1).cells
    assert all(map(scratch.on_disk, [cells.by_row, cells.by_column, cells.entries]))
    assert model == trained(matrix(theirs, weight=weights)).save_raw()


@forms
def test_rare_values_and_extremes_survive_the_sample(sparse):
    cuts = find_cuts(batched(X, 500, sparse), 16, CATEGORICAL)
    for j, edges in enumerate(np.split(cuts.edges, cuts.starts[1:-1])):
        values = np.unique(X[~np.isnan(X[:, j]), j])
        if len(values) <= 16 or CATEGORICAL[j]:
            assert_array_equal(edges[:-1], values)
        else:
            assert edges[0] == values[0] and edges[-1] > values[-1] and len(edges) == 17
            held = np.histogram(X[:, j], edges)[0]
            assert held.max() < 1.5 * held.mean() + 10


def test_a_column_that_the_sample_misses_is_cut_from_all_its_values():
    x = np.full((9000, 1), np.nan, np.float32)
    unsampled = np.setdiff1d(np.arange(9000), cuts_module.plan_cuts(9000, 4, [False])[0])
    x[unsampled[::20], 0] = np.arange(len(unsampled[::20]))
    cuts = find_cuts(batched(x, 700), 4, np.array([False]))
    assert_array_equal(cuts.edges, find_cuts(x, 4, [False]).edges)
    assert np.ptp(np.histogram(x, cuts.edges)[0]) <= 1


def test_a_large_sparse_sample_is_thinned_alike_along_the_way(monkeypatch):
    monkeypatch.setattr(sample, "_SPARSE_ENTRIES", 1000)
    monkeypatch.setattr(sample, "_UNTHINNED_ENTRIES", 0)
    cuts = find_cuts(batched(X, 50, True), 16, CATEGORICAL, WEIGHTS)
    np.testing.assert_equal(cuts, find_cuts(in_form(X, True), 16, CATEGORICAL, WEIGHTS))


def unreadable():
    raise EOFError("The source was read again.")


@forms
@pytest.mark.parametrize(
    "params",
    [{}, {"booster": "dart", "rate_drop": 0.5}, {"objective": "multi:softprob", "num_class": 3}],
)
def test_bins_alone_serve_to_resume_evaluate_and_predict(params, sparse):
    y = Y.astype(int) % 3
    whole, source = matrix(in_form(X, sparse), y), batched(X, 700, sparse)
    data = matrix(source, y)
    learner = trained(data, 1, **params)
    source.read = unreadable
    resumed = trained(data, 6, pickle.loads(pickle.dumps(learner)))
    expected = trained(whole, 7, **params)

    assert resumed.save_raw() == expected.save_raw()
    assert resumed.evaluate([data], ["a"]) == expected.evaluate([whole], ["a"])
    assert_array_equal(expected.predict(data, layer_end=5), expected.predict(whole, layer_end=5))
    assert dataset_of(data).fingerprint() == dataset_of(whole).fingerprint()
    with pytest.raises(EOFError, match="read again"):
        trained(matrix(X * np.where(CATEGORICAL, 1, 1.1), y), **params).predict(data)


@forms
def test_an_evaluation_set_is_exact_beyond_the_training_values(sparse):
    x, y, _ = table(2000, seed=1)
    x[::3] *= np.where(CATEGORICAL, 3, 40)  # new categories too
    x[::5, 7] = 1
    source, whole, data = batched(x, 300, sparse), matrix(x, y), matrix(X)
    valid, learner = matrix(source, y), gw.Learner(SAMPLING)
    for number in range(12):
        learner.update_one_iter(number, data)
        ours, theirs = learner.evaluate([valid, whole], ["a", "a"])
        assert ours == theirs
        source.read = unreadable
    assert_array_equal(learner.predict(valid), learner.inplace_predict(x))


@forms
@pytest.mark.parametrize("params", [{}, {"booster": "dart", "rate_drop": 0.5}])
def test_a_model_of_other_cuts_is_continued_exactly(params, sparse):
    first = trained(matrix(*table(500, seed=2)[:2]), **params)
    ours, theirs = (
        trained(matrix(x), 3, first.__copy__()).save_raw()
        for x in (batched(X, 700, sparse), in_form(X, sparse))
    )
    assert ours == theirs


@forms
@pytest.mark.parametrize("kind", list(gw.PredictionType))
def test_every_kind_of_prediction_streams(kind, sparse):
    learner, fields = trained(matrix(X), 2), {"y": None, "base_margin": Y[:50]}
    ours = learner.predict(matrix(batched(X[:50], 16, sparse), **fields), kind)
    assert_array_equal(ours, learner.predict(matrix(X[:50], **fields), kind))


@pytest.mark.parametrize("params", [{"booster": "gblinear"}, {"updater": "grow_histmaker,refresh"}])
def test_what_needs_the_values_reads_them_again(params):
    ours, theirs = (gw.DMatrix(x, Y) for x in (batched(X, 700), X))
    models = [trained(data, 2, gw.Learner(params)) for data in (ours, theirs)]
    assert models[0].save_raw() == models[1].save_raw()
    assert_array_equal(models[0].predict(ours), models[1].predict(theirs))


def test_it_can_be_sliced_pickled_and_counted():
    data = gw.DMatrix(batched(X, 700), Y, missing=2.0)
    expected = np.where(X == 2, np.nan, X)
    assert_array_equal(dataset_of(pickle.loads(pickle.dumps(data))).features.x, expected)
    assert_array_equal(dataset_of(data.slice([2500, 1])).features.x, expected[[2500, 1]])
    assert data.num_nonmissing() == np.count_nonzero(~np.isnan(expected))


def test_the_fingerprint_tells_any_change_but_not_the_form():
    prints = [
        dataset_of(matrix(x)).fingerprint() for x in (X, np.asfortranarray(X), batched(X, 7, True))
    ]
    assert prints[0] == prints[1] == prints[2]
    nudged = X.copy()
    nudged[5, 1] = np.nextafter(nudged[5, 1], np.float32(9))
    others = [nudged, X[::-1], X[:, ::-1], np.nan_to_num(X)]
    assert len({dataset_of(matrix(x)).fingerprint()["features"] for x in [X, *others]}) == 5
    assert dataset_of(matrix(X, Y[::-1])).fingerprint()["label"] != prints[0]["label"]


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ([X, X[:-1]], "later pass"),
        ([X, np.tile(X, (2, 1))], "later pass"),
        ([X, X[:, :-1]], "later pass"),
        ([in_form(X, True)] * 2 + [in_form(np.nan_to_num(X), True)], "later pass"),
        ([np.where(np.arange(3000)[:, None] == 5, np.inf, X)], "row 5, column 0"),
        ([X - 1], "Invalid categorical value in column 4"),
    ],
)
def test_bad_batches_are_errors(passes, message):
    left = iter(passes)
    source = Batches(X.shape, lambda: [next(left)], isinstance(passes[0], tuple))
    with pytest.raises(GradwoodError, match=message):
        trained(matrix(source))
