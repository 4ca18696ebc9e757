"""Scores a model beside a constant guess, and measures the noise in the gap between them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypedDict

import msgspec
import numpy as np

from gradwood.auto.data.baseline import Baseline
from gradwood.auto.data.dataset import Rows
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
}


@dataclass(frozen=True)
class Evaluator:
    """All that scoring needs besides rows. `offset` was subtracted from labels and outputs."""

    parameters: Mapping[str, Any]
    baseline: Baseline
    offset: float = 0.0

    def evaluate(self, metrics: list[str], rows: Rows, outputs: Array) -> tuple[list[Score], float]:
        """Return the first score and each other one that is defined, and the first one's noise."""
        names = [name for name in metrics[1:] if name != "auc" or np.ptp(rows.labels)]
        first, *others = (self.score(name, rows, outputs) for name in (metrics[0], *names))
        defined = [score for score in others if math.isfinite(score.model)]
        return [first, *defined], self.noise(metrics[0], rows, outputs)

    def score(self, name: str, rows: Rows, outputs: Array, versus: Array | None = None) -> Score:
        """Score the outputs beside `versus`, or else beside the metric's best constant."""
        if versus is None:
            guess = np.array(self.baseline.guess(name), np.float32)
            versus = np.broadcast_to(guess, outputs.shape)
        values = [rows.labels, outputs, versus]
        if self.offset and name not in _SHIFT_INVARIANT:
            values = [array.astype(np.float64) + self.offset for array in values]
        labels = Labels(values[0], rows.unit_weights(), rows.query_bounds())
        metric = get_metric(name, self.parameters)
        return Score(name, metric(values[1], labels), metric(values[2], labels), metric.maximize)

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
    """Labelled rows with their outputs, for the report's figures."""

    labels: Array
    outputs: Array
    shap_rows: Rows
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
