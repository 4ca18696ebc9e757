"""Boosts folds side by side, so that the loop sees one model and stops them at one round.

A fold that stopped at its own best round would fit its held-out rows' noise, and flatter the score.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from gradwood import loop
from gradwood.auto.data.dataset import Rows
from gradwood.auto.data.folds import Fold
from gradwood.auto.train.job import Job
from gradwood.boost.data.dmatrix import BorrowedMatrix, DMatrix
from gradwood.boost.learner import Learner, learner_of, model_of
from gradwood.boost.model.model import BoostedModel
from gradwood.boost.model.tree_ensemble import mean_ensemble
from gradwood.boost.trainable import Boosting
from gradwood.metrics import get_metric
from gradwood.runtime.arrays import Array
from gradwood.runtime.threads import run_queue
from gradwood.runtime.workers import alone, current

_CURVE_ROWS = 2000  # the training curve is there to be looked at, so a sample will do
_TREES_AHEAD = 8  # that each fold may grow before threads wait for one another


def matrix(rows: Rows, categorical: Sequence[bool], threads: int) -> DMatrix:
    """Features beyond those in `categorical` are derived ones, and so numbers."""
    bounds, derived = rows.query_bounds(), rows.x.shape[1] - len(categorical)
    return BorrowedMatrix(
        rows.x,
        rows.labels,
        weight=rows.unit_weights(),
        group=None if bounds is None else np.diff(bounds),
        feature_types=["c" if flag else "q" for flag in categorical] + ["q"] * derived,
        nthread=threads,
    )


def boosting_on(
    job: Job,
    rows: Rows,
    parameters: Mapping[str, Any],
    threads: int,
    start: BoostedModel | None = None,
) -> Boosting:
    """Return a run on this worker's share of the rows, which goes on from `start` if given."""
    categorical = [feature.categorical for feature in job.encoding.schema.features]
    settings = {**job.loss.parameters, **parameters, "eval_metric": job.metric, "nthread": threads}
    learner = Learner(settings) if start is None else learner_of(start, settings)
    data = matrix(job.loss.weighed(rows).share(), categorical, threads)
    return Boosting(learner, data, objective=job.loss.gradients)


class CVBooster(loop.Trainable):
    """An epoch is a round of every fold, and the validation loss is the mean of their scores."""

    kind = "trees"
    step_is_atomic = True

    def __init__(
        self,
        job: Job,
        folds: Sequence[Fold],
        parameters: Sequence[Mapping[str, Any]],
        threads: int,
        *,
        training_curve: bool = False,
    ) -> None:
        self._job, self._folds, shared = job, folds, current().size > 1
        # Workers must meet in the same order, so with several the folds take turns on one thread.
        self._threads = 1 if shared else threads
        each = threads if shared else max(1, threads // len(folds))
        # Every worker has all the rows that are scored, so they agree without a word.
        self._scoring = alone if shared else nullcontext
        categorical = [feature.categorical for feature in job.encoding.schema.features]
        scored = [[fold.held_out] for fold in folds]
        if training_curve:
            scored[0].insert(0, folds[0].training.sample(_CURVE_ROWS))
        with self._scoring():
            self._evals = [[matrix(rows, categorical, each) for rows in own] for own in scored]
        self._runs = [
            boosting_on(job, fold.training, own, each)
            for fold, own in zip(folds, parameters, strict=True)
        ]
        self._maximizes = get_metric(job.metric, job.parameters).maximize
        self._sizes = [len(fold.held_out) for fold in folds]
        self._ahead = max(1, _TREES_AHEAD // job.n_outputs) if len(folds) > 1 else 1
        #: For each fold and round, the score on each of its evaluation sets.
        self._scores: list[list[list[float]]] = [[] for _ in folds]
        self._marks: list[dict[int, Any]] = []  # each fold's snapshots of its latest rounds
        self.rounds = 0

    @property
    def lr(self) -> float:
        return self._runs[0].lr

    def set_lr(self, lr: float) -> None:
        for run in self._runs:
            run.set_lr(lr)

    def step(self, batch: int) -> None:
        self.rounds = batch + 1
        if len(self._scores[0]) > batch:
            return
        ahead = self._ahead if self._job.deadline is None else 1
        goal = min(batch + ahead, self._job.request.rounds)
        waiting = deque(range(len(self._runs)))

        self._marks = [{} for _ in self._runs]

        def add_round(index: int) -> None:
            run, scores = self._runs[index], self._scores[index]
            run.step(len(scores))
            evals = self._evals[index]
            with self._scoring():
                found = run.learner.evaluate(evals, [""] * len(evals))
            scores.append([value for _, _, value in found])
            self._marks[index][len(scores)] = run.snapshot()
            if len(scores) < goal:
                waiting.append(index)  # back in line, so that five folds keep two threads busy

        self._on_threads(add_round, waiting)

    def end_epoch(self) -> loop.Evaluation:
        latest = [scores[self.rounds - 1] for scores in self._scores]
        # A small fold may lack a class, and so have no AUC.
        sized = zip(latest, self._sizes, strict=True)
        known = [(own[-1], n) for own, n in sized if not math.isnan(own[-1])]
        mean = sum(it * n for it, n in known) / sum(n for _, n in known) if known else math.nan
        curves = {"training": latest[0][0]} if len(latest[0]) > 1 else {}
        return loop.Evaluation(mean, {**curves, "held-out": mean})

    def maximizes(self, metric: str) -> bool:
        return self._maximizes

    def snapshot(self) -> list[Any]:
        return [marks[self.rounds] for marks in self._marks]

    def restore(self, snapshot: list[Any]) -> None:
        for run, mark in zip(self._runs, snapshot, strict=True):
            run.restore(mark)
        self.rounds = self._runs[0].learner.boosted_rounds
        self._scores = [scores[: self.rounds] for scores in self._scores]
        self._marks = [{self.rounds: mark} for mark in snapshot]

    def state_dict(self) -> dict[str, Any]:
        """Rounds that folds have run ahead are kept, since undoing them would cost the margins."""
        return {
            "folds": [run.state_dict() for run in self._runs],
            "scores": [list(scores) for scores in self._scores],
            "marks": [list(marks.items()) for marks in self._marks],
            "rounds": self.rounds,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for run, own in zip(self._runs, state["folds"], strict=True):
            run.load_state_dict(own)
        self._scores = [list(scores) for scores in state["scores"]]
        self._marks, self.rounds = [dict(marks) for marks in state["marks"]], state["rounds"]

    def predictions(self) -> Array:
        """Return each held-out row's outputs, from the fold that held it out."""
        outputs = np.empty((sum(self._sizes), self._job.n_outputs), np.float32)

        def predict(index: int) -> None:
            learner, held_out = self._runs[index].learner, self._evals[index][-1]
            outputs[self._folds[index].places] = learner.predict(held_out, strict_shape=True)

        with self._scoring():
            self._on_threads(predict, deque(range(len(self._runs))))
        return outputs

    def average(self) -> BoostedModel:
        """Return one forest whose margin is the mean of the folds', which share a base score."""
        models = [model_of(run.learner) for run in self._runs]
        if len(models) == 1:
            return models[0]
        return replace(models[0], body=mean_ensemble([model.tree_body for model in models]))

    def _on_threads(self, task: Callable[[int], None], waiting: deque[int]) -> None:
        run_queue([task] * min(self._threads, len(self._runs)), waiting)
