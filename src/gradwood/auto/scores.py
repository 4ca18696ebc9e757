"""Scores a model beside a constant guess, and says the result in plain words."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradwood.auto.rows import Rows
from gradwood.metrics import Labels, get_metric
from gradwood.metrics.sums import block_sum, sums_by
from gradwood.report import Score, format_number
from gradwood.runtime.arrays import Array
from gradwood.tables import Label

_QUANTILE_ROWS = 1_000_000
_LUCK = 0.005  # picking the best round alone gains up to this share of the score, on random labels
_PLAIN_NAMES = {
    "logloss": "log loss",
    "mlogloss": "log loss",
    "error": "error rate",
    "merror": "error rate",
    "aucpr": "area under precision-recall",
    "poisson-nloglik": "Poisson loss",
    "quantile": "quantile loss",
    "pre": "precision",
}


def constant_guess(label: Label, rows: Rows, quantiles: Sequence[float]) -> list[float]:
    """Return the best prediction that ignores the features, in the form of the model's own."""
    if label.classes:
        classes = rows.column(rows.labels.__getitem__, np.int16)
        sums = sums_by(classes, rows.weights, len(label.classes), rows.workers)
        sums = np.where(sums > 0, sums, 0.5)  # an unseen class is unlikely, not impossible
        shares = (sums / sums.sum()).tolist()
        return shares[1:] if label.task == "binary" else shares
    if quantiles:
        some = rows.without_features().sample(_QUANTILE_ROWS)
        return np.quantile(
            some.labels, np.array(quantiles), weights=some.weights, method="inverted_cdf"
        ).tolist()
    if rows.weights is None:
        return [block_sum(rows.labels, rows.workers) / rows.total]
    mass = block_sum(rows.weights, rows.workers)
    return [block_sum(rows.labels, rows.workers, rows.weights) / mass]


def score(
    metrics: Sequence[str],
    parameters: Mapping[str, Any],
    rows: Rows,
    predictions: Array,
    constant: Sequence[float],
) -> list[Score]:
    """Return the first metric, and each other one that is defined for these rows."""
    labels = Labels(rows.labels, rows.unit_weights(), rows.query_bounds())
    guesses = np.broadcast_to(np.array(constant, np.float32), predictions.shape)
    scores: list[Score] = []
    for name in metrics:
        if name == "auc" and scores and np.ptp(rows.labels) == 0:
            continue
        metric = get_metric(name, parameters)
        found = Score(name, metric(predictions, labels), metric(guesses, labels), metric.maximize)
        if not scores or math.isfinite(found.model):
            scores.append(found)
    return scores


def scores_to_json(scores: Sequence[Score]) -> dict[str, dict[str, Any]]:
    return {
        name: {"model": finite(model), "constant": finite(constant), "higher_is_better": higher}
        for name, model, constant, higher in scores
    }


def scores_from_json(entries: Mapping[str, Mapping[str, Any]]) -> list[Score]:
    return [
        Score(name, number(it["model"]), number(it["constant"]), bool(it["higher_is_better"]))
        for name, it in entries.items()
    ]


def finite(value: float) -> float | None:
    """JSON has no NaN."""
    return float(value) if math.isfinite(value) else None


def number(value: float | None) -> float:
    return math.nan if value is None else float(value)


def plain_name(metric: str) -> str:
    base, at, rest = metric.partition("@")
    return _PLAIN_NAMES.get(base, base.upper() if len(base) <= 5 else base) + at + rest


def verdict(scores: Sequence[Score], rows: str) -> list[str]:
    """Return a sentence on the first score, and one that needs no training to read.

    `rows` is a phrase such as "69 held-out rows".
    """
    name, model, constant, higher_is_better = scores[0]
    lead = (model - constant) * (1 if higher_is_better else -1)
    if math.isnan(lead):
        return [f"The {plain_name(name)} is not defined on the {rows}."]
    if lead <= 0:
        judgement = "does no better than"
    elif lead < _LUCK * abs(constant):
        judgement = "is about level with"
    else:
        judgement = "barely beats" if lead < 0.02 * abs(constant) else "beats"
    change = ""
    if lead > 0 and not higher_is_better and 0 <= model < constant < math.inf:
        change = f", {_percent(lead / constant)} lower"
    sentences = [
        f"On {rows}, the model {judgement} a constant guess: {plain_name(name)} "
        f"{format_number(model)} against {format_number(constant)}{change}."
    ]
    for name, model, constant, _ in scores:
        if name in ("error", "merror"):
            sentences.append(
                f"It is right {_percent(1 - model)} of the time; always guessing the commonest "
                f"class is right {_percent(1 - constant)} of the time."
            )
        elif name == "mae":
            sentences.append(
                f"It is off by {format_number(model)} on average; always guessing the mean is off "
                f"by {format_number(constant)}."
            )
    return sentences


def _percent(share: float) -> str:
    return "over 99.9%" if 0.999 < share < 1 else f"{share:.1%}"
