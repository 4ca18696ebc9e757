"""What to tell the user about a NaN or Inf, from running its batches again under the tracer."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from gradwood.debug.health.history import Health
from gradwood.debug.record.blame import Blame, NonFiniteError
from gradwood.debug.steps.failure import record_failure
from gradwood.debug.steps.module_numbers import ModuleNumbers
from gradwood.debug.steps.replaying import compiled_blame
from gradwood.debug.steps.saved_step import SavedStep
from gradwood.debug.tracing import find_blame
from gradwood.loop.pytorch.nests import tensors_in
from gradwood.loop.torch_internals import version_of
from gradwood.nets.data.batch import Batch, MappingBatch
from gradwood.nets.state.weights import Weights
from gradwood.nets.step.accumulation import Window
from gradwood.runtime.workers import current

ADVICE = "Check the learning rate, and Adam's eps. `gradwood debug` follows the optimizer too."

_NOT_REPEATED = (
    "A replay of the batches did not repeat it, so no line is named: the step has state of its "
    "own, or changes its inputs. Run the program with `gradwood debug` to find the line."
)
_IN_PLACE = (
    "The step changes its batch in place, so its first run may have put the NaN there. "
    "`gradwood debug` would tell."
)


class Failures:
    """Keeps a Trainer's health, and saves the step that fails in `folder`, if there is one."""

    def __init__(self, weights: Weights, optimizers: list[Any], precision: torch.dtype) -> None:
        self.health = Health(weights.named)
        self.folder: Path | None = None
        self.name_of = weights.name_of
        self.numbers = ModuleNumbers()
        self._weights, self._optimizers = weights, optimizers
        self._autocast = None if precision is torch.float32 else precision

    def capture(self, window: Window, last_step: int) -> SavedStep:
        first = last_step - len(window.replays) + 1
        batches = [
            (step, batch.inputs if isinstance(batch, MappingBatch) else tuple(batch), random)
            for step, (_, batch, random) in enumerate(window.replays, first)
        ]
        model = self._weights.named() if self._weights.module is None else self._weights.module
        taken = dict(window.numbers)
        numbers = [self.numbers.changing(taken.get(index, {})) for index in range(len(batches))]
        return SavedStep.capture(model, self._optimizers, batches, self._autocast, numbers)

    def record(self, error: BaseException, step: Callable[[], SavedStep] | None) -> None:
        record_failure(error, getattr(error, "blame", None), self.health, self.folder, step)


def nonfinite_error(
    what: str,
    bad_weight: str | None,
    batches: Sequence[Batch],
    replay: Callable[[], bool],
    step: int,
) -> tuple[NonFiniteError, bool]:
    """Return the error for every worker to raise, and whether the fault is this worker's.

    `bad_weight` was non-finite already. `replay` says whether all was finite when it ran.
    """
    blame, data, failure = _replayed(batches, replay)
    if blame is None and failure is None:
        blame = compiled_blame(replay, step)
    outcomes = current().gather((blame, "" if bad_weight else data))
    rank = next((rank for rank, (cause, _) in enumerate(outcomes) if cause), 0)
    blame, data = outcomes[rank]
    sentences = [what, "Training stopped before it reached the weights."]
    if bad_weight:
        sentences[1] = (
            f"The weights were not finite before it, such as {bad_weight}: they began so, or an "
            f"update overflowed. {ADVICE}"
        )
    if blame is None:
        sentences.append(_NOT_REPEATED)
    elif len(outcomes) > 1:
        sentences.append(f"It came from worker {rank}.")
    error = NonFiniteError(" ".join(filter(None, (*sentences, data))), blame)
    error.__cause__ = None if blame else failure
    return error, rank == current().rank


def in_validation(loss: float, batch: Batch, replay: Callable[[], object]) -> str:
    blame, data, _ = _replayed([batch], replay)
    lines = (f"A validation batch's loss is {loss}, and so is the mean.", data, blame)
    return "\n".join(str(line) for line in lines if line)


def _replayed(
    batches: Sequence[Batch], replay: Callable[[], object]
) -> tuple[Blame | None, str, Exception | None]:
    """Return the blame, what is wrong with the data if that is to blame, and the replay's error."""
    failure = None

    def attempt() -> object:
        nonlocal failure
        try:
            result = replay()
            return None if isinstance(result, bool) else result
        except Exception as error:  # such as a freed graph; it must not hide the NaN
            failure = error
            return None

    data = [t for batch in batches for t in tensors_in(tuple(batch)) if not t.is_inference()]
    versions = list(map(version_of, data))
    blame = find_blame(attempt)
    if blame is None or blame.phase != "input":
        return blame, "", failure
    changed = versions != list(map(version_of, data))
    return blame, _IN_PLACE if changed else _bad_data(batches), failure


def _bad_data(batches: Sequence[Batch]) -> str:
    for batch in batches:
        for name, nest in (("inputs", batch.inputs), ("targets", batch.targets)):
            for tensor in tensors_in(nest):
                if not tensor.is_nested and len(indices := tensor.to_dense().isnan().nonzero()):
                    return f"The batch's {name} hold NaN, first at {indices[0].tolist()}."
    return ""
