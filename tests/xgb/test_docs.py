"""The examples in the guide for XGBoost users run. Those for shap and Optuna skip without them."""

import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "guide" / "from-xgboost.md").read_text("utf-8")
FIRST, *OTHERS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    defined = {}
    exec(FIRST, defined)
    return defined


def test_the_first_example(names):
    assert names["booster"].best_score < 0.2
    assert set(names["model"].predict(names["X_valid"])) == {"benign", "malignant"}


@pytest.mark.parametrize("example", OTHERS, ids=range(len(OTHERS)))
def test_the_examples_for_other_tools(example, request):
    for module in re.findall(r"^import (\w+)", example, re.MULTILINE):
        pytest.importorskip(module)
    exec(example, request.getfixturevalue("names"))
