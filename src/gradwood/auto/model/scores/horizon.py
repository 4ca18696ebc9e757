"""How a forecast's errors grow with its distance from the rows that the model learnt."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradwood.auto.data.times import is_plausible
from gradwood.matrix.forms import Matrix, feature_values
from gradwood.runtime.arrays import Array

_RANDOM_WALK = 0.5  # the growth to assume where the periods are too short to show it


@dataclass(frozen=True)
class Horizon:
    """Errors are (distance / usual) ** growth times as large as the held-out ones, or as large.

    feature  the one that holds the time
    end      the last time that the model learnt
    usual    how far ahead a typical held-out row was
    """

    feature: int
    end: float
    usual: float
    growth: float

    def __post_init__(self) -> None:
        if not (self.feature >= 0 and self.usual > 0 and 0 <= self.growth <= 1):
            raise ValueError("its horizon is malformed")

    @classmethod
    def of(
        cls, x: Matrix, feature: int, errors: Array, periods: Sequence[Array], is_refitted: bool
    ) -> "Horizon | None":
        """`periods` are positions of held-out rows, latest first. NaN errors don't count."""
        times = feature_values(x, feature).astype(np.float64)
        known = is_plausible(times) & np.isfinite(errors)
        periods = [rows for period in periods if len(rows := period[known[period]])]
        if len(distinct := np.unique(times[known])) < 2:
            return None
        step = np.median(np.diff(distinct))
        origins = [times[rows].min() - step for rows in periods]
        ahead = np.concatenate(
            [times[rows] - at for rows, at in zip(periods, origins, strict=True)]
        )
        sizes, usual = np.abs(errors[np.concatenate(periods)]), np.median(ahead)
        near, growth = ahead <= usual, _RANDOM_WALK
        if not near.all() and sizes[near].any() and sizes[~near].any():
            rise = np.log(sizes[~near].mean() / sizes[near].mean())
            growth = np.clip(rise / np.log(np.median(ahead[~near]) / np.median(ahead[near])), 0, 1)
        end = distinct[-1] if is_refitted else origins[0]
        # Rounded, because processors differ in the last bit of a logarithm.
        return cls(feature, float(end), float(usual), round(float(growth), 3))

    def widening(self, x: Matrix) -> Array:
        ahead = feature_values(x, self.feature).astype(np.float64) - self.end
        return np.fmax(ahead / self.usual, 1) ** self.growth
