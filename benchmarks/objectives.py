"""Nanoseconds per row for gradients and metrics, beside XGBoost's, on one thread.

    python benchmarks/objectives.py [ROWS]

XGBoost has no call for gradients alone. Its figure is a round of a linear model on one empty
column, less the same round with squared error, so it is low by the cost of squared error.
"""

import sys
import timeit
import warnings

import numpy as np
import xgboost

from gradwood.boost.objectives.table import get_objective
from gradwood.metrics import Labels, get_metric

ROWS = int(sys.argv[1]) if len(sys.argv) > 1 else 200_000

# objective, parameters, distinct labels, rows in a query
CASES = [
    ("binary:logistic", {}, 2, 0),
    ("multi:softprob", {"num_class": 10}, 10, 0),
    ("count:poisson", {}, 5, 0),
    ("reg:absoluteerror", {}, 100, 0),
    ("rank:ndcg", {}, 5, 20),
    ("rank:ndcg", {}, 5, 100),
    ("rank:ndcg", {}, 5, 1000),
    ("rank:ndcg", {"lambdarank_pair_method": "mean"}, 5, 100),
]


def per_row(job):
    job()
    return min(timeit.repeat(job, number=1, repeat=3)) / ROWS * 1e9


def measure(name, parameters, distinct, query_size):
    rng = np.random.default_rng(0)
    y = rng.integers(distinct, size=ROWS).astype(np.float32)
    groups = np.append(np.arange(0, ROWS, query_size), ROWS) if query_size else None
    labels, objective = Labels(y, groups=groups), get_objective(name, parameters)
    margin = rng.standard_normal((objective.n_outputs(labels.n_targets), ROWS), np.float32)
    out = np.empty((*margin.shape, 2), np.float32)
    metric = get_metric(objective.default_metric, parameters)
    gradients = per_row(lambda: objective.gradients(margin, labels, out))
    scoring = per_row(lambda: metric(objective.transform_for_metrics(margin.T), labels))

    def peer(chosen, y, group):
        data = xgboost.DMatrix(np.full((ROWS, 1), np.nan), y, base_margin=margin.T, group=group)
        model = xgboost.Booster({"booster": "gblinear", "eta": 0, "nthread": 1, **chosen}, [data])
        rounds = per_row(lambda: model.update(data, 0))
        predicting = per_row(lambda: model.predict(data, output_margin=True))
        return rounds, per_row(lambda: model.eval(data)) - predicting

    theirs = peer({"objective": name, **parameters}, y, np.diff(groups) if query_size else None)
    floor = peer({}, np.zeros(margin.T.shape), None)[0]
    label = " ".join([name, *(f"{key}={value}" for key, value in parameters.items())])
    label += f", queries of {query_size}" if query_size else ""
    print(f"| {label} | {gradients:.1f} | {theirs[0] - floor:.1f} ", end="")
    print(f"| {metric.name} | {scoring:.1f} | {theirs[1]:.1f} |")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*deprecated")
    print(f"XGBoost {xgboost.__version__}, {ROWS} rows")
    print("| Objective | Gradients | XGBoost | Metric | Transform and score | XGBoost |")
    print("|---|---|---|---|---|---|")
    for case in CASES:
        measure(*case)
