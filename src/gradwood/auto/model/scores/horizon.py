"""How a forecast's errors grow with its distance from the rows that the model learnt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gradwood.auto.data.times import is_plausible, stretches
from gradwood.matrix.forms import Matrix, feature_values
from gradwood.runtime.arrays import Array

_STRETCHES = 24  # in a period
_USUAL_IN_PERIOD = 4  # see Horizon
_USUAL_IN_MEDIAN = _USUAL_IN_PERIOD / 2  # the median row is half a period ahead
_RANDOM_WALK = 0.5  # the growth of its errors
# These were chosen by the interval score and coverage, on simulated series and on real ones.
_UNKNOWN_DRIFT, _ALLOWANCE = 0.1, 1.3
_LOPSIDED_BY_LUCK = 0.1


class Persistence(NamedTuple):
    """The shares of the squared error that last from one stretch of a period to the next.

    They tell a wandering series from a noisy one far more surely than the errors' own growth.

    own     within a series
    shared  in the mean of all series
    """

    own: float
    shared: float
    n_periods: int

    @classmethod
    def of(
        cls, times: Array, series: Array, errors: Array, periods: Sequence[Array]
    ) -> "Persistence":
        """`periods` are positions of held-out rows. NaN errors and times don't count."""
        known = np.isfinite(times) & np.isfinite(errors)
        if not (periods := [rows for it in periods if len(rows := it[known[it]])]):
            return cls(0.0, 0.0, 1)
        parts = [k * _STRETCHES + stretches(times[it], _STRETCHES) for k, it in enumerate(periods)]
        rows, cells = np.concatenate(periods), np.concatenate(parts)
        ids, errors = np.unique(series[rows], return_inverse=True)[1], errors[rows]
        # Each series has an equal say, however large it is.
        errors = errors / np.sqrt(_means(ids, errors**2) + 1e-300)[ids]
        own = _lasting(ids * len(periods) * _STRETCHES + cells, errors)
        return cls(own, _lasting(cells, errors), len(periods))

    @property
    def growth(self) -> float:
        return round(_RANDOM_WALK * self.own + _UNKNOWN_DRIFT * self.shared, 3)

    @property
    def allowance(self) -> float:
        """A shared error is drawn just once a period, so the next may well be larger."""
        return 1 + _ALLOWANCE * self.shared / self.n_periods

    @property
    def shows_skew(self) -> bool:
        """The side that a few shared errors fell on says nothing of the next one's."""
        return self.shared < _LOPSIDED_BY_LUCK


def _means(ids: Array, values: Array) -> Array:
    return np.bincount(ids, values) / np.bincount(ids)


def _lasting(cells: Array, errors: Array) -> float:
    """Return the mean product of neighbouring stretches' mean errors, or else their square."""
    cells, ids = np.unique(cells, return_inverse=True)
    means, is_paired = _means(ids, errors), np.diff(cells // _STRETCHES) == 0
    products = (means[1:] * means[:-1])[is_paired] if is_paired.any() else means**2
    return float(np.clip(products.mean(), 0, 1))


@dataclass(frozen=True)
class Horizon:
    """Errors are (distance / usual) ** growth times as large as the stored ones, or as large.

    feature  the one that holds the time
    end      the last time that the model learnt
    usual    the distance that the stored errors are for: about a quarter of a held-out period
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
        cls, x: Matrix, feature: int, periods: Sequence[Array], growth: float, is_refitted: bool
    ) -> "Horizon | None":
        """`periods` are positions of held-out rows, latest first."""
        times = feature_values(x, feature).astype(np.float64)
        known = is_plausible(times)
        periods = [rows for period in periods if len(rows := period[known[period]])]
        if not periods or len(distinct := np.unique(times[np.concatenate(periods)])) < 2:
            return None
        step = np.median(np.diff(distinct))
        origins = [times[rows].min() - step for rows in periods]
        ahead = np.concatenate(
            [times[rows] - at for rows, at in zip(periods, origins, strict=True)]
        )
        end = distinct[-1] if is_refitted else origins[0]
        return cls(feature, float(end), float(np.median(ahead)) / _USUAL_IN_MEDIAN, growth)

    @property
    def narrowing(self) -> float:
        """What takes held-out errors back to the `usual` distance."""
        # Rounded, because processors differ in the last bit of a power.
        return round(_USUAL_IN_MEDIAN**-self.growth, 3)

    @property
    def period(self) -> float:
        return _USUAL_IN_PERIOD * self.usual

    def compounded(self, rise: float) -> "Horizon":
        """Return one that is also `rise` times as wide a period ahead, as far as `growth` goes."""
        steeper = self.growth + np.log(np.fmax(rise, 1)) / np.log(_USUAL_IN_PERIOD)
        return replace(self, growth=round(min(float(steeper), 1.0), 3))

    def widening(self, x: Matrix) -> Array:
        ahead = feature_values(x, self.feature).astype(np.float64) - self.end
        return np.fmax(ahead / self.usual, 1) ** self.growth
