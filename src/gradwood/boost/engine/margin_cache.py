"""One matrix's margins under a model, kept so that a round adds only its new trees."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gradwood.boost.data.convert import Features
from gradwood.boost.data.dataset import Dataset
from gradwood.boost.data.match_columns import align
from gradwood.boost.model.model import BoostedModel
from gradwood.boost.predictor import check_base_margin
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array

STALE = -1

T = TypeVar("T")


class MarginCache:
    """It must not refer to the Dataset, which is its weak key, or neither would be freed."""

    def __init__(self, n_outputs: int, n_rows: int) -> None:
        self.margin = scratch.zeros((n_outputs, n_rows), np.float32, rewritten=True)
        self.rounds = STALE  # how many of them `margin` holds
        self.on_device: Any = None  # a GPU's array that takes the place of `margin` for now
        self.start: Array | None = None  # the matrix's base margin
        self.features: Features  # the matrix's, with the model's columns and codes
        self._source: Features | None = None
        self._revision = STALE
        self._workspace: dict[object, Any] = {}

    def follow(self, data: Dataset, model: BoostedModel) -> None:
        """Take up whatever has been set on the matrix since the last call."""
        if self._revision == data.revision:
            return
        if self._source is not data.features:
            self.features = align(data.features, model.features)
            self._source, self.rounds, self._workspace = data.features, STALE, {}
        start = data.fields.get("base_margin")
        if start is not self.start:
            if start is not None:
                check_base_margin(start, (data.n_rows, model.n_outputs))
            self.start, self.rounds = start, STALE
        self._revision = data.revision

    def host_margin(self) -> Array:
        if self.on_device is not None:
            self.on_device.copy_to_host(self.margin)
            self.on_device = None
        return self.margin

    def new_buffer(self, *more_axes: int) -> Array:
        """Return zeros in the shape of the margins."""
        return scratch.zeros((*self.margin.shape, *more_axes), np.float32, rewritten=True)

    def workspace(self, key: object, build: Callable[[], T]) -> T:
        """Return a booster's buffers, which outlive a change of parameters that keeps `key`."""
        if key not in self._workspace:
            self._workspace.clear()  # free the old buffers first
            self._workspace[key] = build()
        return self._workspace[key]
