"""Run on each worker: its share must be binned as one process bins all the rows."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

sys.path.insert(0, str(Path(__file__).parents[1]))

from boost.divided_tables import SAMPLING, TYPES, Feed, batched, in_form, table

import gradwood as gw
from gradwood import xgb
from gradwood.boost.data.dmatrix import dataset_of
from gradwood.matrix.forms import to_sparse
from gradwood.runtime import scratch
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import alone
from gradwood.trees.binning import edges, sample

edges._SAMPLE_ROWS, sample._EXCHANGED_CELLS = 1, 4096
X, Y, WEIGHTS = table()
DIVISIONS = {2: [[0, 140, 3000], [0, 0, 3000]], 3: [[0, 2990, 2990, 3000]]}


def summary(data, rows):
    history = {}
    model = xgb.train(
        SAMPLING, data, 2, evals=[(data, "a")], evals_result=history, verbose_eval=False
    )
    inner = dataset_of(data)
    cells = inner.bins.binned(inner.features, inner.labels, 16, 1).cells
    entries = cells.entries
    if len(cells.row_starts):
        entries = entries[cells.row_starts[rows.start] : cells.row_starts[rows.stop]]
    layout = inner.features[1:], inner.fingerprint(), cells.features, cells.edges, cells.bundles
    return layout, cells.by_column[:, rows], entries, model.save_raw(), history


def check(own, whole, rows):
    with scratch.limited(0):
        ours = summary(own, slice(0, own.num_row()))
    with alone():
        np.testing.assert_equal(ours, summary(whole, rows))


def check_arrays(rows):
    for sparse, weights in (False, None), (False, WEIGHTS), (True, WEIGHTS):
        whole = gw.DMatrix(in_form(X, sparse), Y, weight=weights, feature_types=TYPES)
        weight = None if weights is None else weights[rows]
        for x in in_form(X[rows], sparse), batched(X[rows], 400, sparse):
            check(gw.DMatrix(x, Y[rows], weight=weight, feature_types=TYPES), whole, rows)


def check_narrow_and_mixed(rows):
    own = to_sparse(X[rows])
    narrow = own._replace(shape=(own.shape[0], int(own.columns.max(initial=0)) + 1))
    for x in narrow, X[rows] if rows.stop < len(X) else own:
        check(xgb.DMatrix(x, Y[rows]), xgb.DMatrix(to_sparse(X), Y), rows)


def check_frames(rows):
    frame = pd.DataFrame({"number": X[:, 0], "word": [f"w{-code}" for code in X[:, 5]]})
    frame["code"] = X[:, 4].astype(int)

    def part(start, stop):
        data = frame[start:stop].astype({"word": "category", "code": "category"})
        return {"data": data, "label": Y[start:stop]}

    whole = xgb.DMatrix(**part(0, len(X)))
    check(xgb.DMatrix(**part(rows.start, rows.stop)), whole, rows)
    feed = Feed(part(at, min(at + 900, rows.stop)) for at in range(rows.start, rows.stop, 900))
    check(xgb.QuantileDMatrix(feed, max_bin=16), whole, rows)


def check_refusals(workers):
    last = workers.rank == workers.size - 1
    for odd, usual, message in [
        ({"data": X[:, :3]}, {}, "number of features"),
        ({"feature_names": list("abcdefghj")}, {"feature_names": list("abcdefghi")}, "'i' and 'j'"),
        ({"feature_types": TYPES}, {}, "categorical"),
        ({"weight": WEIGHTS}, {}, "`weight`"),
        ({"data": X - 1, "feature_types": TYPES}, {"feature_types": TYPES}, "Invalid categorical"),
    ]:
        with pytest.raises(GradwoodError, match=message):
            xgb.train({}, xgb.DMatrix(**{"data": X, "label": Y} | (odd if last else usual)), 1)


def check_that_one_worker_can_predict(workers):
    with alone():
        model = xgb.train({}, xgb.DMatrix(X, Y), 2)
    if workers.rank == workers.size - 1:
        data = xgb.QuantileDMatrix(Feed([{"data": X}]), ref=xgb.QuantileDMatrix(X))
        np.testing.assert_array_equal(model.predict(data), model.inplace_predict(X))


with gw.distributed(timeout=240) as workers:
    check_that_one_worker_can_predict(workers)
    for bounds in DIVISIONS[workers.size]:
        for case in check_arrays, check_narrow_and_mixed, check_frames:
            case(slice(*bounds[workers.rank : workers.rank + 2]))
    check_refusals(workers)
