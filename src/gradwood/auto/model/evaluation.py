"""Scores a model beside a constant guess, and measures the noise in the gap between them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradwood.auto.data.baseline import Baseline
from gradwood.auto.data.dataset import Rows
from gradwood.metrics import Labels, get_metric
from gradwood.report import Score
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for

# These look only at the differences between labels and predictions.
_OF_DIFFERENCES = ("rmse", "mae", "mphe", "quantile")

_BLOCKS, _JACKKNIFE_CELLS = 20, 50_000
# In standard errors. The held-out rows also chose the best round, which earns about one.
_BEYOND_NOISE = 2.33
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


@dataclass(frozen=True)
class Judge:
    """All that scoring needs besides rows. `offset` was subtracted from labels and outputs."""

    parameters: Mapping[str, Any]
    baseline: Baseline
    offset: float = 0.0

    def scores(self, metrics: Sequence[str], rows: Rows, outputs: Array) -> list[Score]:
        """Return the first metric, and each other one that is defined for these rows."""
        scores: list[Score] = []
        for name in metrics:
            if name == "auc" and scores and np.ptp(rows.labels) == 0:
                continue
            found = self.score(name, rows, outputs)
            if not scores or math.isfinite(found.model):
                scores.append(found)
        return scores

    def score(self, name: str, rows: Rows, outputs: Array, rival: Array | None = None) -> Score:
        """Score the outputs beside a `rival`'s, or else beside the metric's best constant."""
        if rival is None:
            rival = np.broadcast_to(np.array(self.baseline.guess(name), np.float32), outputs.shape)
        values = rows.labels, outputs, rival
        if self.offset and name not in _OF_DIFFERENCES:
            values = tuple(it.astype(np.float64) + self.offset for it in values)  # type: ignore[assignment]
        labels = Labels(values[0], rows.unit_weights(), rows.query_bounds())
        metric = get_metric(name, self.parameters)
        return Score(name, metric(values[1], labels), metric(values[2], labels), metric.maximize)

    def noise(self, name: str, rows: Rows, outputs: Array, rival: Array | None = None) -> float:
        """Return the lead that chance could give, by a jackknife over blocks of rows or groups."""
        numbered = replace(rows, x=np.arange(len(rows))[:, None])
        some = numbered.sample(max(5000, _JACKKNIFE_CELLS // outputs.shape[1]))
        units = some.queries if some.groups is None else some.groups
        draws = some.draws(key_for("blocks"), units)(slice(0, len(some)))
        blocks = np.unique(draws, return_inverse=True)[1] % _BLOCKS
        count = int(blocks.max()) + 1
        if count < 2:
            return math.inf

        def lead_without(block: int) -> float:
            kept = some.take(np.flatnonzero(blocks != block))
            places = np.ravel(kept.x)  # type: ignore[arg-type]
            if kept.weights is not None and not kept.weights.any():
                return math.nan
            theirs = None if rival is None else rival[places]
            return self.score(name, kept, outputs[places], theirs).lead

        leads = np.array([lead_without(block) for block in range(count)])
        if not np.isfinite(leads).all():  # the score rests on one block
            return math.inf
        # Fewer rows are noisier, but fewer rows from the same groups hardly are.
        share = len(some) / len(rows) if units is None or some.queries is not None else 1
        error = math.sqrt((count - 1) * leads.var() * share)
        return float(f"{_student(_BEYOND_NOISE, count - 1) * error:.6g}")


def _student(z: float, freedom: int) -> float:
    """Return Student's quantile for a normal one, by the Cornish-Fisher expansion."""
    return z * (1 + (z**2 + 1) / (4 * freedom) + (5 * z**4 + 16 * z**2 + 3) / (96 * freedom**2))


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
