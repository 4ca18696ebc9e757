"""Boosting under the shared loop: an epoch is a round."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial, update_wrapper
from typing import Any

import numpy as np

from gradwood import loop
from gradwood.boost.data.convert import Features
from gradwood.boost.data.dataset import Dataset
from gradwood.boost.data.dmatrix import DMatrix, dataset_of
from gradwood.boost.engine.predict import MARGIN, VALUE
from gradwood.boost.learner_core import LearnerCore
from gradwood.boost.params.identity import INCIDENTAL, as_texts, differences
from gradwood.loop.callbacks.monitor import declared_direction
from gradwood.metrics import METRICS
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import Workers, alone, current

#: Takes the round, the margins and the matrix; returns gradients and hessians.
RoundObjective = Callable[[int, Array, DMatrix], tuple[Any, Any]]
#: Takes predictions (margins under a custom objective) and the matrix; returns a pair of a name
#: and a value, or a list of them. Under several workers it gets all their rows, without features.
CustomMetric = Callable[[Array, DMatrix], Any]
Evals = Iterable[tuple[DMatrix, str]]


class Boosting(loop.Trainable):
    """A learner with its data, as the loop sees it.

    Scores are named "set-metric". The validation loss is the last score of the last set, and the
    training loss is the last score of the training matrix, if that is among the sets.
    """

    kind = "trees"
    step_is_atomic = True

    def __init__(
        self,
        learner: LearnerCore,
        data: DMatrix,
        evals: Evals = (),
        objective: RoundObjective | None = None,
        metric: CustomMetric | None = None,
    ) -> None:
        self.learner, self.data = learner, data
        self.evals = list(evals)
        self._objective, self._metric = objective, metric
        names = [name for _, name in self.evals]
        if len(set(names)) < len(names):
            raise GradwoodError(f"Evaluation sets need different names, and these are {names}.")
        self._first_parameters = as_texts(learner.parameters)
        self._gathered: dict[tuple[Dataset, int], DMatrix] = {}
        self._custom_names: set[str] = set()
        #: The latest round's (set, metric, value), in order.
        self.scores: list[tuple[str, str, float]] = []

    @property
    def lr(self) -> float:
        return self.learner.parameters["eta"]

    def set_lr(self, lr: float) -> None:
        if lr != self.lr:
            self.learner.set_param("eta", lr)

    def step(self, batch: int) -> None:
        objective = None
        if self._objective is not None:  # under the function's name, for the debugger
            objective = update_wrapper(partial(self._objective, batch), self._objective, updated=())
        self.learner.update_one_iter(batch, self.data, objective)

    def end_epoch(self) -> loop.Evaluation | None:
        if not self.evals:
            return None
        scores, loss = [], None
        for data, name in self.evals:
            of_set = self.learner.evaluate((data,), (name,))
            if self._metric is not None:
                of_set += [(name, *score) for score in self._custom_scores(self._metric, data)]
            if of_set and data is self.data:
                loss = of_set[-1][2]
            scores += of_set
        self.scores = scores
        named = {f"{name}-{metric}": value for name, metric, value in scores}
        return loop.Evaluation(scores[-1][2] if scores else None, named, loss)

    def _custom_scores(self, metric: CustomMetric, data: DMatrix) -> list[tuple[str, float]]:
        kind = VALUE if self._objective is None else MARGIN
        predictions = self.learner.predict(data, kind, validate_features=False)
        if (workers := current()).size == 1:
            result = metric(predictions, data)
        else:  # only all the rows together give what one process would get
            parts = workers.gather(predictions)
            gathered = self._without_features(data, workers)
            with alone():
                result = metric(np.concatenate([p for p in parts if len(p)] or parts), gathered)
        try:
            pairs = result if isinstance(result, list) else [result]
            scores = [(str(name), float(value)) for name, value in pairs]
        except (TypeError, ValueError):
            raise GradwoodError(
                f"A custom metric must return (name, value) or a list of them, not {result!r}."
            ) from None
        self._custom_names = {name for name, _ in scores}
        return workers.from_first(scores)

    def _without_features(self, matrix: DMatrix, workers: Workers) -> DMatrix:
        """Return a matrix with the labels, weights, margins and groups of every worker's rows."""
        data = dataset_of(matrix)
        if (key := (data, data.revision)) not in self._gathered:
            parts, (_, n_rows) = workers.gather(data.row_fields()), workers.place(data.n_rows)
            joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            dataset = Dataset(Features(np.empty((n_rows, 0), np.float32)))
            with alone():
                dataset.set_info(**joined)
            self._gathered[key] = matrix._around(dataset)
        return self._gathered[key]

    def maximizes(self, metric: str) -> bool | None:
        """A custom metric says by its `higher_is_better`, or by having a built-in one's name."""
        if not self.scores:
            return False  # there is nothing to watch yet, and it is asked again when there is
        named = {f"{name}-{scored}": scored for name, scored, _ in self.scores}
        name = named.get(metric) or self.scores[-1][1]
        declared = declared_direction(self._metric)
        if declared is not None and name in self._custom_names:
            return declared
        entry = METRICS.get(name.removesuffix("-").partition("@")[0])
        return None if entry is None else entry.maximize

    def snapshot(self) -> dict[str, Any]:
        return self.learner._ensemble.model.body.snapshot()

    def restore(self, snapshot: dict[str, Any]) -> None:
        ensemble = self.learner._ensemble
        with ensemble.lock:
            ensemble.set_body(ensemble.model.body.restored(snapshot))

    def state_dict(self) -> dict[str, Any]:
        state = self.learner.__getstate__()
        return {
            "learner": state | {"written": as_texts(state["parameters"])},
            "first_parameters": self._first_parameters,
            "data": self._fingerprints,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for part in differences(self._fingerprints, state["data"]):
            raise GradwoodError(f"It was written for other data: the {part} differs.")
        given, first = self._first_parameters, state["first_parameters"]
        last = state["learner"]["written"]  # a schedule may have changed them since
        for name in sorted(differences(given, first)):
            if name not in last or given.get(name) != last[name]:
                raise GradwoodError(
                    f"It was written with {name}={first.get(name) or 'unset'}, and this run has "
                    f"{name}={given.get(name) or 'unset'}. Use the same parameters."
                )
        incidental = {name: self.learner.parameters[name] for name in INCIDENTAL}
        self.learner.__setstate__(state["learner"])
        self.learner.set_params(incidental)
        self._first_parameters = first

    @cached_property
    def _fingerprints(self) -> dict[str, Any]:
        fingerprints: dict[str, Any] = {}
        for data, name in [(self.data, "training"), *self.evals]:
            parts = dataset_of(data).fingerprint()
            fingerprints[f"size of the {name} set"] = parts.pop("size")
            fingerprints |= {
                f"checksum of the {name} set's {part}": str(parts[part]) for part in parts
            }
        return fingerprints
