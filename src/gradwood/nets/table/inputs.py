"""Preprocessing for the net: scaled numbers, piecewise-linear encodings and category indices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradwood.runtime.arrays import Array

_MIN_CATEGORY_ROWS = 3
_MAX_CATEGORIES = 5000  # of one feature: each step updates the entire embedding table
_BOUND = 3.0


class Inputs(NamedTuple):
    """Rows for the net, each part as (rows, width), or in a batch as (folds, rows, width).

    values  float32: each numeric feature, scaled, then a flag for each that can be missing
    places  float32: for each embedded number, its position among its knots, from 0
    slots   int64: for each categorical feature, its row of the embedding table
    """

    values: Tensor
    places: Tensor
    slots: Tensor


@dataclass(frozen=True)
class InputMap:
    """What is learned about the features before training. It never sees a label.

    numeric      (N,) the numeric features' columns in the matrix
    centers      (N,) float64 medians
    spreads      (N,) float64, above 0
    flagged      the columns of numeric features that were missing in training
    embedded     (E,) the columns of numeric features with more than two values
    knots        (E, pieces + 1) float64, ascending; a short row repeats its last
    categorical  (C,) the categorical features' columns
    known        the codes that have a slot, each as feature's place in C * 2**24 + code, ascending

    Slot i < C takes the missing, rare and unseen values of feature i, and `known` follow.
    """

    numeric: Array
    centers: Array
    spreads: Array
    flagged: Array
    embedded: Array
    knots: Array
    categorical: Array
    known: Array

    @classmethod
    def learn(cls, x: Array, is_categorical: Sequence[bool], pieces: int) -> "InputMap":
        """Columns past those in `is_categorical` are numbers that need no embedding."""
        numeric, centers, spreads, flagged, embedded, knots = [], [], [], [], [], []
        categorical: list[int] = []
        known = [np.empty(0, np.int64)]
        for column in range(x.shape[1]):
            is_original = column < len(is_categorical)
            present = x[~np.isnan(x[:, column]), column].astype(np.float64)
            distinct, counts = np.unique(present, return_counts=True)
            if is_original and is_categorical[column]:
                commonest = np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]
                codes = distinct[commonest[counts[commonest] >= _MIN_CATEGORY_ROWS]]
                known.append(len(categorical) * 2**24 + np.sort(codes).astype(np.int64))
                categorical.append(column)
                continue
            center, spread = _center_and_spread(present)
            numeric.append(column)
            centers.append(center)
            spreads.append(spread)
            if len(present) < len(x):
                flagged.append(column)
            if is_original and len(distinct) > 2 and pieces:
                embedded.append(column)
                knots.append(_knots(distinct, counts, pieces))
        width = max(map(len, knots), default=1)
        padded = [np.pad(row, (0, width - len(row)), "edge") for row in knots]
        return cls(
            np.array(numeric, np.int64),
            np.array(centers, np.float64),
            np.array(spreads, np.float64),
            np.array(flagged, np.int64),
            np.array(embedded, np.int64),
            np.array(padded, np.float64).reshape(len(knots), width),
            np.array(categorical, np.int64),
            np.concatenate(known),
        )

    def check(self, n_features: int) -> None:
        """Raise ValueError unless these arrays, which came from a file, fit one another."""
        columns = (self.numeric, self.flagged, self.embedded, self.categorical)
        is_valid = (
            all(a.ndim == 1 and a.dtype == np.int64 for a in (*columns, self.known))
            and all(((a >= 0) & (a < n_features)).all() for a in columns)
            and len(self.numeric) + len(self.categorical) == n_features
            and self.centers.shape == self.spreads.shape == self.numeric.shape
            and (self.spreads > 0).all()
            and self.knots.ndim == 2
            and self.knots.shape[0] == len(self.embedded)
            and self.knots.shape[1] > bool(len(self.embedded))
        )
        if not is_valid:
            raise ValueError("the net's inputs do not fit the schema")

    def apply(self, x: Array) -> Inputs:
        """Return the inputs for a (rows, features) matrix. They are finite whatever it holds."""
        n_numeric = len(self.numeric)
        values = np.empty((n_numeric + len(self.flagged), len(x)), np.float32)
        for row, column in enumerate(self.numeric):
            scaled = (x[:, column] - self.centers[row]) / self.spreads[row]
            values[row] = np.nan_to_num(scaled / np.hypot(1, scaled / _BOUND))
        values[n_numeric:] = np.isnan(x.T[self.flagged])

        places = np.empty((len(self.embedded), len(x)), np.float32)
        centers = dict(zip(self.numeric, self.centers, strict=True))
        for row, column in enumerate(self.embedded):
            knots = np.unique(self.knots[row])
            filled = np.nan_to_num(x[:, column], nan=centers.get(column, 0))
            places[row] = np.interp(filled, knots, np.arange(len(knots)))

        base = np.arange(len(self.categorical))[:, None]
        keys = base * 2**24 + np.nan_to_num(x.T[self.categorical], nan=-(2.0**62)).astype(np.int64)
        index = np.searchsorted(self.known, keys)
        is_known = np.append(self.known, -1)[index] == keys
        slots = np.where(is_known, len(base) + index, base)
        return Inputs(*(torch.from_numpy(part.T) for part in (values, places, slots)))


def _center_and_spread(values: Array) -> tuple[float, float]:
    """The median and the interquartile range, widened where most values nearly coincide."""
    if not len(values):
        return 0.0, 1.0
    low, lower, median, upper, high = np.quantile(values, [0.05, 0.25, 0.5, 0.75, 0.95])
    return median, max(upper - lower, (high - low) / 4) or np.ptp(values) / 2 or 1.0


def _knots(distinct: Array, counts: Array, pieces: int) -> Array:
    """Quantiles, with ties counted by their square root so a common value can't take all knots."""
    if len(distinct) <= pieces + 1:
        return distinct
    mass = np.cumsum(np.sqrt(counts))
    wanted = np.linspace(mass[0], mass[-1], pieces + 1)
    return np.unique(distinct[np.searchsorted(mass, wanted)])
