"""What each threshold on a probability would catch, and the choice of one."""

from dataclasses import dataclass

import numpy as np

from gradwood.auto.data.dataset import Rows
from gradwood.auto.options.threshold import ThresholdRule
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, Option

_STEPS = 200  # that are kept, both in the rows flagged and in the positives caught
RARE_SHARE = 0.2


def decide(outputs: Array, threshold: float | None) -> Array:
    """Return each row's class, as the members number them."""
    if outputs.shape[1] > 1:
        return outputs.argmax(axis=1)
    is_positive = (
        outputs[:, 0] > 0.5 if threshold is None else outputs[:, 0] >= np.float32(threshold)
    )
    return is_positive.astype(np.intp)


@dataclass(frozen=True)
class DecisionCurve:
    """For falling thresholds, down to 0: the weight of the positives and negatives they flag."""

    thresholds: list[float]
    caught: list[float]
    false_alarms: list[float]

    def __post_init__(self) -> None:
        sizes = {len(self.thresholds), len(self.caught), len(self.false_alarms)}
        if len(sizes) > 1 or not (self.caught and self.caught[-1] + self.false_alarms[-1] > 0):
            raise ValueError("its curve of thresholds is malformed")

    @classmethod
    def of(cls, rows: Rows, outputs: Array) -> "DecisionCurve":
        levels, ranks = np.unique(-outputs[:, 0], return_inverse=True)
        weights = np.ones(len(rows)) if rows.weights is None else rows.weights
        caught, false = (
            np.bincount(ranks, weights * (rows.labels == it)).cumsum() for it in (1, 0)
        )
        # Halfway to the next row's probability, a new row is as likely to fall on either side.
        halfway = ((levels[:-1].astype(np.float64) + levels[1:]) / -2).astype(np.float32)
        thresholds = np.append(np.where(halfway > -levels[1:], halfway, -levels[:-1]), 0)
        shares = np.arange(1, _STEPS + 1) / _STEPS
        kept = [np.searchsorted(each, shares * each[-1]) for each in (caught, caught + false)]
        at = np.unique(np.concatenate([*kept, [len(levels) - 1]]))
        return cls(
            thresholds[at].tolist(), *(each[at].round(3).tolist() for each in (caught, false))
        )

    @property
    def share(self) -> float:
        """The positives' share of the rows."""
        return self.caught[-1] / (self.caught[-1] + self.false_alarms[-1])

    @property
    def is_rare(self) -> bool:
        return 0 < self.share < RARE_SHARE

    def at(self, threshold: float) -> tuple[float, float]:
        """Return the positives caught and the false alarms at one of the `thresholds`."""
        index = self.thresholds.index(threshold)
        return self.caught[index], self.false_alarms[index]

    def top(self, share: float) -> float:
        """Return the share of the positives that lie in this share of the rows, likeliest first."""
        flagged = np.append(0, np.add(self.caught, self.false_alarms))
        return float(np.interp(share * flagged[-1], flagged, [0, *self.caught]) / self.caught[-1])

    def choose(self, rule: ThresholdRule) -> float:
        if rule.name == "probability":
            return rule.value
        caught, false = np.array(self.caught), np.array(self.false_alarms)
        if not (caught[-1] and false[-1]):
            cause = " needs held-out rows of both classes, and one has none. Give a probability."
            raise GradwoodError(Option("threshold"), cause)
        precision = caught / np.maximum(caught + false, 1e-30)
        if rule.name == "precision" and precision.max() < rule.value:
            raise GradwoodError(
                f"No threshold gives a precision of {rule.value:g} on the held-out rows: the best "
                f"is {precision.max():.3f}. Ask ", Option("threshold"), " for less.",
            )  # fmt: skip
        merits = {
            "f1": caught / (caught + false + caught[-1]),
            "balanced": caught / caught[-1] - false / false[-1],
            "recall": caught >= (rule.value - 1e-9) * caught[-1],
            "precision": caught * (precision >= rule.value),
            "cost": rule.value * caught - false,
        }[rule.name]
        if rule.name == "cost" and merits.max() < 0:  # no row is worth flagging
            return 1.0
        return self.thresholds[int(merits.argmax())]


@dataclass(frozen=True)
class Decision:
    """How a model of two classes labels a row, and how that fared on some labelled rows.

    threshold  None for the likelier label
    """

    curve: DecisionCurve
    threshold: float | None
    caught: float
    false_alarms: float

    @classmethod
    def of(cls, rows: Rows, outputs: Array, threshold: float | None) -> "Decision":
        weights = decide(outputs, threshold) * (1 if rows.weights is None else rows.weights)
        caught, false = (round(float(weights[rows.labels == it].sum()), 3) for it in (1, 0))
        return cls(DecisionCurve.of(rows, outputs), threshold, caught, false)
