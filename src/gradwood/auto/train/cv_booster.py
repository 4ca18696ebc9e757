"""Boosts folds side by side, so that the loop sees one model and stops them all at one round.

A fold that stopped at its own best round would fit its held-out rows' noise, and inflate the score.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from gradwood import loop
from gradwood.auto.data.dataset import Rows
from gradwood.auto.data.survival import survival_bounds
from gradwood.auto.prepare.folds import Fold
from gradwood.auto.train.job import TrainingJob
from gradwood.boost.data.dmatrix import BorrowedMatrix, DMatrix
from gradwood.boost.folds import FoldBoosting
from gradwood.boost.learner import Learner, learner_of, model_of
from gradwood.boost.model.model import BoostedModel
from gradwood.boost.model.tree_ensemble import mean_ensemble
from gradwood.boost.trainable import Boosting
from gradwood.runtime.arrays import Array
from gradwood.runtime.threads import run_queue
from gradwood.runtime.workers import alone, current

_CURVE_ROWS = 2000  # the training curve is only plotted, so a sample will do
_TREES_AHEAD = 8  # that each fold may grow before threads wait for one another


def to_dmatrix(job: TrainingJob, rows: Rows, threads: int) -> DMatrix:
    """Features beyond the schema's are derived ones, and so numbers."""
    types = ["c" if feature.categorical else "q" for feature in job.encoding.schema.features]
    bounds, margins = rows.query_bounds(), rows.margins
    return BorrowedMatrix(
        rows.x,
        rows.labels if rows.durations is None else rows.durations,
        **survival_bounds(rows, "label_{}_bound"),
        weight=rows.unit_weights(),
        base_margin=None if margins is None else margins[:, None].repeat(job.n_outputs, axis=1),
        group=None if bounds is None else np.diff(bounds),
        feature_types=types + ["q"] * (rows.x.shape[1] - len(types)),
        nthread=threads,
    )


def make_boosting(
    job: TrainingJob,
    rows: Rows,
    parameters: Mapping[str, Any],
    threads: int,
    start: BoostedModel | None = None,
) -> Boosting:
    """Return a run on this worker's share of the rows, which continues `start` if given."""
    merged = {**job.loss.parameters, **parameters, "eval_metric": job.metric, "nthread": threads}
    learner = Learner(merged) if start is None else learner_of(start, merged)
    data = to_dmatrix(job, job.loss.reweight(rows).worker_share(), threads)
    return Boosting(learner, data, objective=job.loss.gradients)


class CVBooster(FoldBoosting):
    """An epoch is a round of every fold, and the validation loss is the mean of their scores."""

    def __init__(
        self,
        job: TrainingJob,
        folds: Sequence[Fold],
        parameters: Sequence[Mapping[str, Any]],
        threads: int,
        *,
        training_curve: bool = False,
    ) -> None:
        self._job, self._folds, is_distributed = job, folds, current().size > 1
        # Collectives must come in one order, so on several workers the folds take turns.
        self._threads = 1 if is_distributed else min(threads, len(folds))
        threads = threads if is_distributed else max(1, threads // len(folds))
        # Every worker has all the rows that are scored, so scoring needs no all-reduce.
        self._scoring = alone if is_distributed else nullcontext
        scored = [[fold.held_out] for fold in folds]
        if training_curve:
            scored[0].insert(0, folds[0].training.sample(_CURVE_ROWS))
        with self._scoring():
            self._evals = [[to_dmatrix(job, rows, threads) for rows in sets] for sets in scored]
        pairs = zip(folds, parameters, strict=True)
        super().__init__([make_boosting(job, f.training, params, threads) for f, params in pairs])
        self._sizes = [len(fold.held_out) for fold in folds]
        is_ahead = len(folds) > 1 and job.deadline is None
        n_trees = 1 if parameters[0].get("split_projections") else job.n_outputs
        self._rounds_ahead = max(1, _TREES_AHEAD // n_trees) if is_ahead else 1
        #: For each fold and round, the score on each of its evaluation sets.
        self._scores: list[list[list[float]]] = [[] for _ in folds]
        self._snapshots: list[dict[int, Any]] = []  # of each fold's latest rounds
        self.rounds = 0

    def step(self, batch: int) -> None:
        self.rounds = batch + 1
        if len(self._scores[0]) > batch:
            return
        goal = min(batch + self._rounds_ahead, self._job.settings.rounds)
        waiting = deque(range(len(self.runs)))
        self._snapshots = [{} for _ in self.runs]

        def add_round(index: int) -> None:
            run, scores, evals = self.runs[index], self._scores[index], self._evals[index]
            run.step(len(scores))
            with self._scoring():
                results = run.learner.evaluate(evals, [""] * len(evals))
            scores.append([value for _, _, value in results])
            self._snapshots[index][len(scores)] = run.snapshot()
            if len(scores) < goal:
                waiting.append(index)  # back in line, so that five folds keep two threads busy

        run_queue([add_round] * self._threads, waiting)

    def end_epoch(self) -> loop.Evaluation:
        latest = [scores[self.rounds - 1] for scores in self._scores]
        # A small fold may lack a class, and so have no AUC.
        sized = zip(latest, self._sizes, strict=True)
        known = [(scores[-1], n) for scores, n in sized if not math.isnan(scores[-1])]
        mean = sum(x * n for x, n in known) / sum(n for _, n in known) if known else math.nan
        curves = {"training": latest[0][0]} if len(latest[0]) > 1 else {}
        return loop.Evaluation(mean, {**curves, "held-out": mean})

    def maximizes(self, metric: str) -> bool:
        return self._job.constant_score.higher_is_better

    def snapshot(self) -> list[Any]:
        return [by_round[self.rounds] for by_round in self._snapshots]

    def restore(self, snapshot: list[Any]) -> None:
        super().restore(snapshot)
        self.rounds = self.runs[0].learner.boosted_rounds
        self._scores = [scores[: self.rounds] for scores in self._scores]
        self._snapshots = [{self.rounds: of_fold} for of_fold in snapshot]

    def state_dict(self) -> dict[str, Any]:
        """Rounds that folds have run ahead are kept, since undoing them would cost the margins."""
        return super().state_dict() | {
            "scores": [list(scores) for scores in self._scores],
            "marks": [list(by_round.items()) for by_round in self._snapshots],
            "rounds": self.rounds,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._scores = [list(scores) for scores in state["scores"]]
        self._snapshots, self.rounds = list(map(dict, state["marks"])), state["rounds"]

    def predictions(self) -> Array:
        """Return each held-out row's outputs, from the fold that held it out."""
        outputs = np.empty((sum(self._sizes), self._job.n_outputs), np.float32)

        def predict(index: int) -> None:
            learner, held_out = self.runs[index].learner, self._evals[index][-1]
            outputs[self._folds[index].positions] = learner.predict(held_out, strict_shape=True)

        with self._scoring():
            run_queue([predict] * self._threads, deque(range(len(self.runs))))
        return outputs

    def forest(self) -> BoostedModel:
        """Return the mean of random folds, which share a base score; or else the first fold."""
        models = [model_of(run.learner) for run in self.runs]
        if not self._job.validation.is_averaged:
            return models[0]
        widest = max(models, key=lambda model: model.n_features)  # the others lack its formulas
        return replace(widest, body=mean_ensemble([model.tree_body for model in models]))
