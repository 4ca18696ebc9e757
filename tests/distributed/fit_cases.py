"""Fits each case in both regimes, and saves the models. python fit_cases.py TABLES OUT"""

import sys
import warnings
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import gradwood as gw
from gradwood.auto.prepare import splits
from gradwood.auto.train.features import value_search
from gradwood.matrix import row_view, shard
from gradwood.tables import load

QUICK = {"rounds": 4, "eta": 0.3, "subsample": 0.7, "colsample_bytree": 0.9}
LARGE = [
    (load, "_SMALL_CELLS", 0),
    (load, "_SMALL_CELLS_IN_FEW_ROWS", 0),
    (splits, "MAX_HELD_OUT", 700),
]
ENCODED_BY_VALUE = [(value_search, name, 0) for name in ("_MIN_ROWS", "_MIN_HELD_OUT", "_MIN_GAIN")]
FAST = {"effort": "fast"}

#: The target, the keywords, and the settings. Only the first two cases search for settings.
CASES = {
    "binary": ("flag", {}, {}),
    "folds": ("amount", {"weight": "weight"}, {"folds": 3, "pairs": 2}),
    "classes": ("grade", {**FAST, "split_by": "shop"}, {"folds": 2}),
    "shared trees": ("grade", {**FAST, "task": "multiclass"}, {"split_projections": 1}),
    "time": ("amount", {**FAST, "time": "week", "split_by": "shop"}, {}),
    "valid": ("amount", {**FAST, "valid": "part-1.parquet", "task": "quantile"}, {}),
    "ranking": ("grade", {**FAST, "query": "search"}, {}),
    "text": ("grade", {"text": "remark", "weight": "weight"}, {"folds": 2, "race": False}),
    "trend": ("growth", {"time": "week", "series": "town"}, {"folds": 2, "race": False}),
    "ending": ("partial", {**FAST, "time": "week", "text": "remark"}, {}),
    "stopped": ("noise", FAST, {"rounds": 30, "patience": 2}),
    "one query a worker": ("grade", {**FAST, "query": "half"}, {}),
}
ROLES = {"flag", "amount", "grade", "noise", "weight", "shop", "search", "half", "remark"}
ROLES |= {"growth", "partial"}


def chosen(size):
    """Return each regime's cases. Two workers take most of the small, and three of the large."""
    both = ["binary"]
    return {"small": both if size == 3 else CASES, "large": both if size == 2 else CASES}


def fit_all(tables, out, span_rows, size=1, **more):
    for regime, names in chosen(size).items():
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            changes = [(shard, "_SPAN_ROWS", span_rows), (row_view, "_BLOCK_CELLS", 7 * span_rows)]
            changes += ENCODED_BY_VALUE
            for change in changes + (LARGE if regime == "large" else []):
                stack.enter_context(mock.patch.object(*change))
            for name in names:
                target, keywords, settings = CASES[name]
                if "valid" in keywords:
                    keywords = {**keywords, "valid": tables / keywords["valid"]}
                gw.fit(
                    str(tables / "part-*.parquet"),
                    target,
                    drop=sorted(ROLES - {target, *keywords.values()}),
                    set=QUICK | settings,
                    out=out / f"{regime} {name}.gw",
                    **keywords,
                    **more,
                )


if __name__ == "__main__":
    with gw.distributed(timeout=120) as workers:
        fit_all(Path(sys.argv[1]), Path(sys.argv[2]), 100 * workers.size + 1, workers.size)
