"""The cases of benchmarks/odd_shapes.py, the large ones made small."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import gradwood as gw
from gradwood import xgb
from gradwood.runtime.workers import Workers
from gradwood.trees.binning.binned_matrix import BinnedMatrix, find_cuts
from gradwood.trees.grow.phases.state import make_workspace
from gradwood.trees.grow.settings import GrowthSettings

pytestmark = pytest.mark.filterwarnings("ignore::gradwood.DataWarning")

pytest.importorskip("resource")
SHAPES = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/odd_shapes.py"))["SHAPES"]
SMALLER = {
    "20,000 columns": {"width": 60},
    "1,000 classes": {"count": 80},
    "a million categories": {"count": 5000},
    "depth 30": {"rows": 1500},
    "10,000 rounds": {"rounds": 200},
}
REFUSED_BY_FIT = {
    "one row": "only one value",
    "every column all missing": "no column to learn from",
    "labels near 3e38": "below 1e38",
}


@pytest.mark.parametrize("auto", [False, True], ids=["xgb", "fit"])
@pytest.mark.parametrize("name", SHAPES)
def test_an_odd_shape_gets_a_right_answer_or_a_refusal(monkeypatch, tmp_path, name, auto):
    monkeypatch.chdir(tmp_path)
    case = partial(SHAPES[name], auto, **SMALLER.get(name, {}))
    if auto and name in REFUSED_BY_FIT:
        with pytest.raises(gw.GradwoodError, match=REFUSED_BY_FIT[name]):
            case()
    else:
        case()


def test_tiny_labels_get_the_same_trees_in_any_unit():
    x = np.random.default_rng(0).standard_normal((300, 2), np.float32)

    def predicted(unit):
        data = xgb.DMatrix(x, x[:, 0] * x[:, 1] * unit)
        return xgb.train({}, data, 20).predict(data) / unit

    np.testing.assert_array_equal(predicted(2.0**-10), predicted(2.0**-60))


def test_the_room_for_a_huge_tree_is_in_proportion_to_its_rows():
    rows = 500_000
    x, margin = np.zeros((rows, 1), np.float32), np.zeros((1, rows), np.float32)
    cells = BinnedMatrix(x, find_cuts(x, 256, np.zeros(1, bool))).cells
    gradients = np.zeros((1, rows, 2), np.float32)
    room = make_workspace(cells, gradients, margin, 1, GrowthSettings(), rows, 1, Workers())
    assert room.rows.spans.nbytes <= 32 * rows
