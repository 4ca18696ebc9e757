"""Conformal bounds on a prediction, from the errors on held-out rows."""

import math
from dataclasses import dataclass, replace

import numpy as np

from gradwood.auto.data.dataset import Rows
from gradwood.auto.model.scores.horizon import Horizon
from gradwood.matrix.forms import Matrix
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError

BAND_ROWS, _MAX_BANDS = 400, 10
_LARGEST = float(np.finfo(np.float32).max)
_MAX_ERRORS = 999  # kept for a band; with these, a level such as 0.975 needs no rounding


@dataclass(frozen=True)
class LevelChange:
    """A prediction at the new level is greater by this `share` of itself, and by `shift`."""

    share: float = 0.0
    shift: float = 0.0

    def __post_init__(self) -> None:
        if not 0 < abs(self.share) + abs(self.shift) < _LARGEST:
            raise ValueError("its ending is malformed")


@dataclass(frozen=True)
class Residuals:
    """Errors in bands of the prediction, since errors often grow with it.

    With an exposure, the bands are of rates, and an error is divided by the exposure's root.

    edges   ascending: a prediction's band is the number of edges that are no greater
    errors  for each band, ascending: its errors, or evenly spaced ones among them
    rows    how many errors there were in all
    signed  whether they are actual less predicted. If not, they are its size.
    floor   what no target was below: 0, less any offset
    longest  about the largest exposure
    horizon  for a model that was scored on later periods
    ending   a change at the last time, which the model did not learn and which may last
    """

    edges: list[float]
    errors: list[list[float]]
    rows: int
    signed: bool = False
    floor: float | None = None
    longest: float | None = None
    horizon: Horizon | None = None
    ending: LevelChange | None = None

    def __post_init__(self) -> None:
        if len(self.edges) != len(self.errors) - 1 or not all(self.errors):
            raise ValueError("its residuals are malformed")

    @classmethod
    def of(
        cls,
        rows: Rows,
        predicted: Array,
        floor: float | None = None,
        signed: bool = True,
        band_rows: int = BAND_ROWS,
    ) -> "Residuals":
        counted = slice(None) if rows.weights is None else rows.weights > 0
        predicted = predicted[counted].astype(np.float64)
        errors, ordered = rows.labels[counted] - predicted, np.sort(predicted)
        errors *= 1 if rows.exposures is None else np.sqrt(rows.exposures[counted])
        errors = errors if signed else np.abs(errors)
        n_bands = int(np.clip(len(errors) // band_rows, 1, _MAX_BANDS))
        edges: list[float] = []
        taken = 0
        for edge in ordered[np.arange(1, n_bands) * len(ordered) // n_bands]:
            below = int(np.searchsorted(ordered, edge))
            if below - taken >= band_rows // 2:  # equal predictions can leave a band few rows
                edges, taken = [*edges, float(edge)], below
        bands = np.searchsorted(edges, predicted, side="right")
        longest = None if rows.exposures is None else float(f"{rows.exposures.max():.1g}")
        kept = [_thinned(np.sort(errors[bands == band])) for band in range(len(edges) + 1)]
        return cls(edges, [band.tolist() for band in kept], len(errors), signed, floor, longest)

    def scaled(self, factor: float) -> "Residuals":
        return replace(self, errors=[[factor * it for it in band] for band in self.errors])

    def bounds(
        self,
        predicted: Array,
        level: float,
        exposures: Array | None = None,
        x: Matrix | None = None,
    ) -> Array:
        """Return (rows, 2): bounds that hold a new row's target with a chance of `level`."""
        if not (isinstance(level, float | np.floating) and 0 < level < 1):
            raise GradwoodError(f"An interval lies between 0 and 1, such as 0.9. It is {level!r}.")
        if _rank(self.rows, level) > self.rows:
            needed = math.ceil(round(level / (1 - level), 4))
            cause = f"An interval of {level} needs at least {needed:,} held-out rows"
            raise GradwoodError(f"{cause}, and the model had {self.rows:,}. Ask for a lower level.")
        rates = predicted if exposures is None else predicted / np.maximum(exposures, 1e-300)
        margins = np.array([self._margins(k, level) for k in range(len(self.errors))], np.float32)
        margins = margins[np.searchsorted(self.edges, rates, side="right")]
        if exposures is not None:  # past those of training, the rate's own error begins to tell
            beyond = np.maximum(exposures / (self.longest or np.inf), 1)
            margins *= (np.sqrt(exposures) * beyond**0.25)[:, None]
        if self.horizon and x is not None:  # about the middle, so that a bias doesn't grow too
            half_widths = np.diff(margins) / 2
            margins += half_widths * [-1, 1] * (self.horizon.widening(x)[:, None] - 1)
        if self.ending:
            moves = self.ending.share * np.fmax(predicted - (self.floor or 0), 0)
            moves += self.ending.shift * (1 if exposures is None else exposures)
            margins += np.column_stack([np.fmin(moves, 0), np.fmax(moves, 0)])
        bounds = predicted[:, None] + margins
        return bounds if self.floor is None else np.maximum(bounds, self.floor)

    def _margins(self, band: int, level: float) -> tuple[float, float]:
        """Miss equally on both sides, if there are errors enough to tell the sides apart."""
        errors = self.errors[band]
        if self.signed and (rank := _rank(len(errors), (1 + level) / 2)) <= len(errors):
            return errors[-rank], errors[rank - 1]
        if (rank := _rank(len(errors), level)) <= len(errors):
            width = sorted(map(abs, errors))[rank - 1]
        else:
            # A panel's small bands borrow from neighbours alone, since the others are unlike them.
            # Large ones borrow from all, which is what stored models have always given.
            is_small = len(errors) < BAND_ROWS // 2
            reach = int(level / (1 - level) / len(errors)) if is_small else _MAX_BANDS
            near = self.errors[max(0, band - reach) : band + reach + 1]
            width = max(max(-it[0], it[-1]) for it in near)
        return -width, width


def _rank(count: int, level: float) -> int:
    return max(1, math.ceil((count + 1) * level - 1e-9))


def _thinned(errors: Array) -> Array:
    """Keep errors at ranks that are rounded outwards, so that no bound gets narrower."""
    if len(errors) <= _MAX_ERRORS:
        return errors
    places = np.arange(1, _MAX_ERRORS + 1) * (len(errors) + 1) / (_MAX_ERRORS + 1)
    ranks = np.where(2 * places < len(errors), np.floor(places), np.ceil(places)).astype(np.intp)
    return errors[np.concatenate([[1], ranks[1:-1], [len(errors)]]) - 1]
