"""What a caller does to their data after making a matrix never reaches training."""

import copy
import tracemalloc
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_matrix

import gradwood as gw
from gradwood import xgb
from gradwood.boost.data.dmatrix import dataset_of

X = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
Y = X[:, 0].copy()


class Lender:
    """Another library's array."""

    def __init__(self, values):
        self.values, self.__array_interface__ = values, values.__array_interface__

    def __array__(self, *_, **__):
        return self.values


def sources(folder):
    """Yield data, and an array through which it can be changed."""
    yield (x := X.copy()), x
    yield (x := np.asfortranarray(X)), x
    yield (whole := np.r_[X, X])[:60], whole
    yield (x := np.ma.array(X.copy())), x
    yield (x := csr_matrix(X)), x.data
    yield (x := csr_matrix(X).tocsc()), x.data
    yield pd.DataFrame(x := X.copy(), copy=False), x
    yield pd.DataFrame(x := X.copy(), copy=False).to_numpy(), x
    yield Lender(x := X.copy()), x
    yield np.asarray(Lender(x := X.copy())), x
    np.save(folder / "x.npy", X)
    yield (x := np.load(folder / "x.npy", "r+")), x


@pytest.mark.parametrize("kind", [gw.DMatrix, xgb.DMatrix, xgb.QuantileDMatrix])
def test_a_later_change_is_not_seen_or_fails(kind, tmp_path):
    expected = xgb.train({}, xgb.DMatrix(X, Y), 2).inplace_predict(X)
    for data, handle in sources(tmp_path):
        labels, weights = Y.copy(), np.ones(60, np.float32)
        matrix = kind(data, labels, weight=weights)
        labels[:], weights[:30] = 0, 0
        with suppress(*[ValueError] * (kind is xgb.QuantileDMatrix)):
            handle[...] = 0
        assert np.array_equal(xgb.train({}, matrix, 2).inplace_predict(X), expected), type(data)
        del matrix
        handle[...] = 1


def test_an_array_is_writable_again_once_its_last_matrix_has_gone():
    whole = X.copy()
    head, tail = whole[:30], whole[30:]
    first, second = xgb.QuantileDMatrix(head, Y[:30]), xgb.QuantileDMatrix(tail)
    model, twin = xgb.train({}, first, 1), copy.copy(second)
    del first, second
    assert not (whole.flags.writeable or tail.flags.writeable)
    del twin
    assert whole.flags.writeable and head.flags.writeable and tail.flags.writeable
    assert model.num_boosted_rounds() == 1


def test_who_spends_no_memory_on_a_copy():
    x, seen = X.copy(), []
    assert np.shares_memory(dataset_of(xgb.QuantileDMatrix(x)).features.x, x)

    class Watch(xgb.callback.TrainingCallback):
        def after_iteration(self, *_):
            seen.append(x.flags.writeable)

    xgb.XGBRegressor(n_estimators=1, callbacks=[Watch()]).fit(x, Y)
    assert seen == [True]


@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame])
def test_converted_values_are_not_copied_again(form):
    data = form(np.ones((100_000, 10)))
    tracemalloc.start()
    try:
        gw.DMatrix(data)
        assert tracemalloc.get_traced_memory()[1] < 6e6
    finally:
        tracemalloc.stop()
