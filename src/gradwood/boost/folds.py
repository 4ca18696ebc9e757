"""The folds of a cross-validation, boosted together as one model under the loop."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradwood import loop
from gradwood.boost.trainable import Boosting


class FoldBoosting(loop.Trainable):
    """An epoch is a round of every fold, so all stop at one round. The loop sees mean scores."""

    kind = "trees"
    step_is_atomic = True

    def __init__(self, runs: Sequence[Boosting]) -> None:
        self.runs = runs
        #: The latest round's (set, metric, (mean, standard deviation)), in order.
        self.scores: list[tuple[str, str, tuple[float, float]]] = []

    @property
    def lr(self) -> float:
        return self.runs[0].lr

    def set_lr(self, lr: float) -> None:
        for run in self.runs:
            run.set_lr(lr)

    def step(self, batch: int) -> None:
        for run in self.runs:
            run.step(batch)

    def end_epoch(self) -> loop.Evaluation | None:
        for run in self.runs:
            run.end_epoch()
        values = np.array([[value for _, _, value in run.scores] for run in self.runs])
        summaries = zip(values.mean(axis=0).tolist(), values.std(axis=0).tolist(), strict=True)
        self.scores = [
            (data, metric, summary)
            for (data, metric, _), summary in zip(self.runs[0].scores, summaries, strict=True)
        ]
        means = {f"{data}-{metric}": mean for data, metric, (mean, _) in self.scores}
        return loop.Evaluation(self.scores[-1][2][0], means) if means else None

    def maximizes(self, metric: str) -> bool | None:
        return self.runs[0].maximizes(metric)

    def snapshot(self) -> list[Any]:
        return [run.snapshot() for run in self.runs]

    def restore(self, snapshot: list[Any]) -> None:
        for run, saved in zip(self.runs, snapshot, strict=True):
            run.restore(saved)

    def state_dict(self) -> dict[str, Any]:
        return {"folds": [run.state_dict() for run in self.runs]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for run, saved in zip(self.runs, state["folds"], strict=True):
            run.load_state_dict(saved)
