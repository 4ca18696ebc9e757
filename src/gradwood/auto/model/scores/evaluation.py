"""Scores a model beside a constant guess, and measures the noise in the gap between them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypedDict

import msgspec
import numpy as np

from gradwood.auto.data.baseline import Baseline
from gradwood.auto.data.dataset import Rows
from gradwood.auto.data.survival import survival_bounds
from gradwood.auto.model.scores import formulas
from gradwood.auto.model.scores.thresholds import decide
from gradwood.auto.options.tasks import LABEL_METRICS
from gradwood.metrics import Labels, get_metric
from gradwood.report import Score, Times
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for

# These look only at the differences between labels and predictions.
_SHIFT_INVARIANT = ("rmse", "mae", "mphe", "quantile")

_BLOCKS, _JACKKNIFE_CELLS = 20, 50_000
# In standard errors. The held-out rows also chose the best round, which earns about one.
_CRITICAL_Z = 2.33
_DISPLAY_NAMES = {
    "logloss": "log loss",
    "mlogloss": "log loss",
    "error": "error rate",
    "merror": "error rate",
    "aucpr": "area under precision-recall",
    "poisson-nloglik": "Poisson loss",
    "quantile": "quantile loss",
    "pre": "precision",
    "r2": "R²",
    "balanced_accuracy": "balanced accuracy",
    "cox-nloglik": "Cox loss",
    "aft-nloglik": "AFT loss",
}


@dataclass(frozen=True)
class Evaluator:
    """All that scoring needs besides rows. `offset` was subtracted from labels and outputs."""

    parameters: Mapping[str, Any]
    baseline: Baseline
    offset: float = 0.0
    threshold: float | None = None  # of two classes

    def evaluate(self, metrics: list[str], rows: Rows, outputs: Array) -> tuple[list[Score], float]:
        """Return the scores, and the first one's noise."""
        return self.scores(metrics, rows, outputs), self.noise(metrics[0], rows, outputs)

    def scores(self, metrics: list[str], rows: Rows, outputs: Array) -> list[Score]:
        """Return the first score, and each other one that is defined."""
        names = [name for name in metrics[1:] if name != "auc" or np.ptp(rows.labels)]
        first, *others = (self.score(name, rows, outputs) for name in (metrics[0], *names))
        return [first, *(score for score in others if math.isfinite(score.model))]

    def score(self, name: str, rows: Rows, outputs: Array, versus: Array | None = None) -> Score:
        """Score the outputs beside `versus`, or else beside the metric's best constant."""
        if versus is None:
            guess = np.array(self.baseline.guess(name), np.float32)
            versus = np.broadcast_to(guess, outputs.shape)
        if rows.exposures is not None and rows.weights is not None:
            outputs, versus = rows.amounts(outputs), rows.amounts(versus)
            weights = rows.weights / np.where(rows.exposures > 0, rows.exposures, 1)
            rows = replace(rows, labels=rows.amounts(rows.labels), weights=weights)
        is_decided = name in LABEL_METRICS or (name == "error" and self.threshold is not None)
        if is_decided or name in ("r2", "concordance"):
            # Of constant guesses, only "always positive" has an F1 score.
            rival = 0.0 if name == "f1" else None
            model = self._own_score(name, rows, outputs, self.threshold)
            return Score(name, model, self._own_score(name, rows, versus, rival), name != "error")
        if name == "aft-nloglik":  # which takes margins
            outputs, versus = np.log(outputs), np.log(versus)
        values = [rows.labels if rows.durations is None else rows.durations, outputs, versus]
        if self.offset and name not in _SHIFT_INVARIANT:
            values = [array.astype(np.float64) + self.offset for array in values]
        labels = Labels(
            values[0], rows.unit_weights(), rows.query_bounds(), **survival_bounds(rows, "{}")
        )
        metric = get_metric(name, self.parameters)
        return Score(name, metric(values[1], labels), metric(values[2], labels), metric.maximize)

    def _own_score(self, name: str, rows: Rows, outputs: Array, threshold: float | None) -> float:
        weights = np.ones(len(rows)) if rows.weights is None else rows.weights
        if not weights.any():
            return math.nan
        if name == "r2":
            return formulas.r_squared(rows.labels, outputs[:, 0], weights)
        if rows.durations is not None:
            sign = -1 if self.parameters["objective"] == "survival:aft" else 1
            return formulas.concordance(rows.durations, sign * outputs[:, 0], weights)
        truth, chosen = rows.labels.astype(np.intp), decide(outputs, threshold)
        return formulas.label_score(name, truth, chosen, weights, max(2, outputs.shape[1]))

    def noise(self, name: str, rows: Rows, outputs: Array, versus: Array | None = None) -> float:
        """Return the lead that chance could give, by a jackknife over blocks of rows or groups."""
        numbered = replace(rows, x=np.arange(len(rows))[:, None])  # to trace the sampled rows
        sample = numbered.sample(max(5000, _JACKKNIFE_CELLS // outputs.shape[1]))
        units = sample.queries if sample.groups is None else sample.groups
        draws = sample.draws(key_for("blocks"), units)(slice(0, len(sample)))
        blocks = np.unique(draws, return_inverse=True)[1] % _BLOCKS
        count = int(blocks.max()) + 1
        if count < 2:
            return math.inf

        def lead_without(block: int) -> float:
            kept = sample.take(np.flatnonzero(blocks != block))
            positions = np.ravel(kept.x)  # type: ignore[arg-type]
            if kept.weights is not None and not kept.weights.any():
                return math.nan
            compared = None if versus is None else versus[positions]
            return self.score(name, kept, outputs[positions], compared).lead

        leads = np.array([lead_without(block) for block in range(count)])
        if not np.isfinite(leads).all():  # the score rests on one block
            return math.inf
        # Fewer rows are noisier, but fewer rows from the same groups hardly are.
        share = len(sample) / len(rows) if units is None or sample.queries is not None else 1
        error = math.sqrt((count - 1) * leads.var() * share)
        return float(f"{_student(_CRITICAL_Z, count - 1) * error:.6g}")


def _student(z: float, freedom: int) -> float:
    """Return Student's quantile for a normal one, by the Cornish-Fisher expansion."""
    return z * (1 + (z**2 + 1) / (4 * freedom) + (5 * z**4 + 16 * z**2 + 3) / (96 * freedom**2))


class ScoredSample(NamedTuple):
    """Labelled rows with their outputs, for the report's figures and the held-out predictions.

    rows   without their features
    folds  the one that held out each row
    """

    rows: Rows
    outputs: Array
    shap_rows: Rows
    folds: Array | None = None
    times: Times | None = None


class ScoreRecord(TypedDict):
    model: float | None
    constant: float | None
    higher_is_better: bool


def scores_to_json(scores: Sequence[Score]) -> dict[str, ScoreRecord]:
    return {
        name: {"model": _or_null(model), "constant": _or_null(constant), "higher_is_better": higher}
        for name, model, constant, higher in scores
    }


def scores_from_json(records: Mapping[str, ScoreRecord]) -> list[Score]:
    return [
        Score(name, _or_nan(score["model"]), _or_nan(score["constant"]), score["higher_is_better"])
        for name, score in records.items()
    ]


def curves_to_json(curves: Mapping[str, Sequence[float]]) -> dict[str, list[float | None]]:
    return {name: list(map(_or_null, curve)) for name, curve in curves.items()}


def curves_from_json(record: object) -> dict[str, list[float]]:
    curves = msgspec.convert(record, dict[str, list[float | None]])
    return {name: list(map(_or_nan, curve)) for name, curve in curves.items()}


def _or_null(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    return float(value) if math.isfinite(value) else None


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value


def display_name(metric: str) -> str:
    name, separator, argument = metric.partition("@")
    return _DISPLAY_NAMES.get(name, name.upper() if len(name) <= 5 else name) + separator + argument
