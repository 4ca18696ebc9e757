"""Held-out loss of gradwood beside XGBoost, with equal parameters, on the public tables.

    python benchmarks/quality.py [tables] [objectives] [--rounds N] [--only TEXT]

`tables` trains each table with its task's usual objective; `objectives` trains every objective on
tables that suit it. Both libraries' predictions are scored by XGBoost's own metric. A ratio under
1 means that gradwood's loss is lower; for a score that is maximised, the ratio is inverted.
"""

import argparse
import json
import warnings
from collections import defaultdict
from functools import cache
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd
import xgboost

from gradwood import xgb
from gradwood.metrics import get_metric

TABLES = Path(__file__).resolve().parents[2] / "shared" / "data" / "tables"
USUAL = {
    "binary": "binary:logistic",
    "multiclass": "multi:softprob",
    "regression": "reg:squarederror",
}
PRICES = ["california_housing", "diamonds", "wine_quality"]
YES_OR_NO = ["magic", "telco_churn", "credit_default"]
COUNTS = ["insurance_claims", "bike_sharing"]
RATINGS = ["insteval_rank"]
LEVELS = [0.1, 0.5, 0.9]

# objective, other parameters, tables
OBJECTIVES = [
    ("reg:squarederror", {}, PRICES),
    ("reg:squarederror", {"booster": "gblinear"}, ["wine_quality"]),
    ("reg:squaredlogerror", {}, ["wine_quality", "insurance_claims"]),
    ("reg:pseudohubererror", {"base_score": 5}, ["wine_quality"]),
    ("reg:absoluteerror", {}, PRICES),
    ("reg:quantileerror", {"quantile_alpha": LEVELS}, PRICES),
    ("reg:expectileerror", {"expectile_alpha": LEVELS}, PRICES),
    ("reg:gamma", {}, PRICES),
    ("reg:tweedie", {}, COUNTS),
    ("count:poisson", {}, COUNTS),
    ("reg:logistic", {}, YES_OR_NO),
    ("binary:logistic", {}, YES_OR_NO),
    ("binary:logitraw", {"eval_metric": "auc"}, YES_OR_NO),
    ("binary:hinge", {}, YES_OR_NO),
    ("multi:softprob", {}, ["covertype_20k"]),
    ("multi:softmax", {}, ["covertype_20k"]),
    ("survival:cox", {}, ["flchain"]),
    *[
        ("survival:aft", {"aft_loss_distribution": noise}, ["flchain"])
        for noise in ("normal", "logistic", "extreme")
    ],
    ("rank:ndcg", {}, RATINGS),
    ("rank:ndcg", {"lambdarank_pair_method": "mean"}, RATINGS),
    ("rank:ndcg", {"lambdarank_unbiased": True}, RATINGS),
    ("rank:map", {}, RATINGS),
    ("rank:pairwise", {}, RATINGS),
]


@cache
def split(name):
    """Return a fixed 80/20 split of a table's rows, or of its queries."""
    table = pd.read_parquet(TABLES / f"{name}.parquet")
    for column in table.select_dtypes(exclude="number"):
        codes = table[column].astype("category").cat.codes
        table[column] = codes if column == "target" else table[column].astype("category")
    if "query" in table:
        table["query"] = pd.factorize(table["query"])[0]
        held_out = np.random.default_rng(0).random(len(table))[table["query"]] < 0.2
        return table[~held_out], table[held_out]
    order = np.random.default_rng(0).permutation(len(table))
    return table.iloc[order[: len(table) * 4 // 5]], table.iloc[order[len(table) * 4 // 5 :]]


def matrix(library, table, objective, smallest_label):
    x = table.drop(columns=["target", "query", "event"], errors="ignore")
    y, info = table["target"].to_numpy(float), {}
    if objective.startswith(("binary", "multi", "reg:logistic")):
        y = y - smallest_label
    if objective.startswith("rank"):
        y, info["qid"] = y >= 4 if objective == "rank:map" else y - 1, table["query"].to_numpy()
    if objective == "survival:cox":
        y = np.where(table["event"], y + 1, -y - 1)
    if objective == "survival:aft":
        upper = np.where(table["event"], y + 1, np.inf)
        info = {"label_lower_bound": y + 1, "label_upper_bound": upper}
    return library.DMatrix(x, y, enable_categorical=True, **info)


def compare(name, objective, extra, rounds):
    """Return the metric's name, gradwood's score and XGBoost's."""
    train, test = split(name)
    parameters = {"objective": objective, "eta": 0.1, "nthread": 1, **extra}
    if objective.startswith("multi"):
        parameters["num_class"] = train["target"].nunique()
    if extra.get("booster") == "gblinear":
        train, test = train.select_dtypes("number"), test.select_dtypes("number")

    def data(library, table):
        return matrix(library, table, objective, train["target"].min())

    margins = [
        library.train(parameters, data(library, train), rounds).predict(
            data(library, test), output_margin=True
        )
        for library in (xgb, xgboost)
    ]
    scores = []
    for margin in margins:  # a model with no trees predicts its base margin
        held_out = data(xgboost, test)
        held_out.set_base_margin(margin)
        judge = xgboost.Booster({**parameters, "booster": "gbtree"}, [held_out])
        metric, score = judge.eval(held_out, "test").split("test-")[1].split(":")
        scores.append(float(score))
    return metric, *scores


def report(title, runs, rounds):
    print(f"\n{title}\n\n| Objective | Table | Metric | gradwood | XGBoost | Ratio |")
    print("|---|---|---|---|---|---|")
    ratios = defaultdict(list)
    for objective, extra, name in runs:
        metric, ours, theirs = compare(name, objective, extra, rounds)
        ratio = theirs / ours if get_metric(metric, extra).maximize else ours / theirs
        ratios[objective].append(ratio)
        label = " ".join([objective, *(f"{key}={value}" for key, value in extra.items())])
        print(f"| {label} | {name} | {metric} | {ours:.5g} | {theirs:.5g} | {ratio:.4f} |")
    ratios["all"] = [ratio for group in ratios.values() for ratio in group]
    print("\n| Objective | Runs | Geometric mean of the ratios |\n|---|---|---|")
    for objective, group in ratios.items():
        print(f"| {objective} | {len(group)} | {geometric_mean(group):.4f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["tables", "objectives"])
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--only", default="", help="run what has this in its objective or table")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*deprecated")
    index = json.loads((TABLES / "index.json").read_text())
    parts = {
        "tables": [(USUAL[t["task"]], {}, name) for name, t in index.items() if t["task"] in USUAL],
        "objectives": [(o, extra, name) for o, extra, names in OBJECTIVES for name in names],
    }
    print(f"XGBoost {xgboost.__version__}, {arguments.rounds} rounds, eta 0.1")
    for part in arguments.parts:
        runs = [run for run in parts[part] if arguments.only in f"{run[0]} {run[2]}"]
        if runs:
            report(part.capitalize(), runs, arguments.rounds)


if __name__ == "__main__":
    main()
