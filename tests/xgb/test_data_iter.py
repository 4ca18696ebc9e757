import gc
import os
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from boost.divided_tables import SAMPLING, TYPES, Feed, in_form, table
from numpy.testing import assert_array_equal
from scipy.sparse import csr_matrix

from gradwood import xgb
from gradwood.boost.data.dmatrix import dataset_of
from gradwood.runtime import scratch

X, Y, WEIGHTS = table()


def feed(x, y, size, sparse=False, **options):
    parts = [slice(at, at + size) for at in range(0, len(x), size)]
    batches = [
        {
            "data": in_form(x[p], sparse),
            "label": y[p],
            "weight": WEIGHTS[: len(x)][p],
            "feature_types": TYPES,
        }
        for p in parts
    ]
    return Feed(batches, **options)


def run(train, valid, **params):
    history, evals = {}, [(train, "train"), (valid, "valid")]
    model = xgb.train(
        SAMPLING | params, train, 6, evals=evals, evals_result=history, verbose_eval=False
    )
    return model.save_raw(), history, model.predict(valid).tolist()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("size", [97, 1024, 5000])
@pytest.mark.parametrize("kind", [xgb.QuantileDMatrix, xgb.ExtMemQuantileDMatrix])
def test_training_and_evaluation_need_only_the_bins(kind, size, sparse, tmp_path):
    held_out = table(900, seed=1)[:2]
    prefix = tmp_path / "cache" if kind is xgb.ExtMemQuantileDMatrix else None
    feeds = [feed(*rows, size, sparse, cache_prefix=prefix) for rows in ((X, Y), held_out)]
    train = kind(feeds[0], max_bin=16)
    valid = kind(feeds[1], ref=train)
    assert feeds[0].passes == 3 + sparse
    for source in feeds:
        source.batches.clear()
    whole = [
        xgb.DMatrix(in_form(x, sparse), y, weight=WEIGHTS[: len(x)], feature_types=TYPES)
        for x, y in ((X, Y), held_out)
    ]

    assert run(train, valid) == run(*whole)
    assert run(train, valid, rate_drop=0.5, booster="dart") == run(
        *whole, rate_drop=0.5, booster="dart"
    )
    inner = dataset_of(train)
    cells = inner.bins.binned(inner.features, inner.labels, 16, 1).cells
    assert scratch.on_disk(cells.by_row) == scratch.on_disk(cells.by_column) == bool(prefix)


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="reads the process's mappings")
def test_no_batch_is_kept_and_the_files_go_with_the_matrix(tmp_path):
    given = []

    class Fresh(Feed):
        def next(self, input_data):
            def copy(data):
                given.append(weakref.ref(data := data.copy()))
                input_data(data=data)

            return super().next(copy)

    data = xgb.ExtMemQuantileDMatrix(Fresh([{"data": X}] * 2, cache_prefix=f"{tmp_path}/cache"))
    assert given and not any(batch() is not None for batch in given)
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    del data
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    with pytest.raises(ValueError, match="absent: No such file"):
        xgb.ExtMemQuantileDMatrix(feed(X, Y, 999, cache_prefix=tmp_path / "absent" / "cache"))


@pytest.mark.parametrize("changed_pass", [1, 2])
@pytest.mark.parametrize(
    "other",
    [
        [{"data": X + 1, "label": Y}],
        [{"data": X, "label": Y + 1}],
        [{"data": X[:-1], "label": Y[:-1]}],
        [{"data": X[:, :-1], "label": Y}],
        [{"data": X, "label": Y}] * 2,
        [{"data": in_form(X, True), "label": Y}],
        [],
    ],
)
def test_other_data_on_a_later_pass_is_an_error(other, changed_pass):
    class Fickle(Feed):
        def reset(self):
            self.left = iter(other if self.passes == changed_pass else self.batches)

    with pytest.raises(xgb.core.XGBoostError, match="later pass"):
        xgb.QuantileDMatrix(Fickle([{"data": X, "label": Y}]))


def test_categories_are_matched_between_batches_and_with_the_training_set():
    frame = pd.DataFrame({"number": X[:, 0], "word": [f"w{code}" for code in X[:, 5] % 60]})

    def part(start, stop):
        return {"data": frame[start:stop].astype({"word": "category"}), "label": Y[start:stop]}

    train = xgb.QuantileDMatrix(Feed(part(at, at + 100) for at in range(0, 2900, 100)), max_bin=16)
    valid = xgb.QuantileDMatrix(Feed([part(2900, 2910), part(2910, 2930)]), ref=train)
    assert run(train, valid) == run(xgb.DMatrix(**part(0, 2900)), xgb.DMatrix(**part(2900, 2930)))


def test_a_sparse_batch_may_be_narrower():
    x = np.nan_to_num(X)
    batches = [{"data": csr_matrix(x[:1000])}, {"data": csr_matrix(x[1000:, :7])}]
    assert_array_equal(xgb.QuantileDMatrix(Feed(batches)).get_data().toarray(), x)


def test_a_matrix_with_a_reference_trains_as_it_does_in_memory():
    x, y = np.nan_to_num(X * 3), Y
    ref = xgb.QuantileDMatrix(X)
    models = [
        xgb.train({}, data, 3).save_raw()
        for data in (
            xgb.QuantileDMatrix(x, y, ref=ref),
            xgb.QuantileDMatrix(
                Feed({"data": x[p], "label": y[p]} for p in np.s_[:9, 9:]), ref=ref
            ),
        )
    ]
    assert models[0] == models[1]


@pytest.mark.parametrize(
    ("qids", "sizes", "weights"),
    [
        ([[0, 0, 1], [1, 1, 1], [], [1, 2, 2], [3, 3, 3]], [2, 5, 2, 3], [1, 2, 3, 4]),
        ([[0, 0, 1], [0, 0, 0], [0, 1, 1]], [2, 1, 3, 1, 2], [1, 2, 1, 1, 2]),  # each counts anew
    ],
)
def test_a_query_that_is_cut_by_a_batch_is_one_query(qids, sizes, weights):
    batches = [{"data": X[: len(qid)], "qid": qid, "weight": np.unique(qid) + 1} for qid in qids]
    data = xgb.QuantileDMatrix(Feed(batches))
    assert (data.get_group().tolist(), data.get_weight().tolist()) == (sizes, weights)


def test_a_query_with_two_weights_is_refused():
    batches = [{"data": X[:2], "qid": qid, "weight": [1, 2]} for qid in ([0, 1], [1, 2])]
    with pytest.raises(ValueError, match="the same weight in each batch"):
        xgb.DMatrix(Feed(batches))
