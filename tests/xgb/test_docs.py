"""The first example in the guide for XGBoost users. tests/integrations runs those that follow."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "guide" / "from-xgboost.md").read_text("utf-8")


def test_the_first_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names := {})

    assert names["booster"].best_score < 0.2
    assert set(names["model"].predict(names["X_valid"])) == {"benign", "malignant"}
