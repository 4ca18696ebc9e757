"""What to tell the user about a NaN or Inf, from running its batches again under the tracer."""

import logging
from collections.abc import Callable, Sequence

from gradwood.debug import Blame, NonFiniteError, find_blame
from gradwood.debug.record.exceptions import may_be_guard
from gradwood.debug.tracing import find_cause
from gradwood.loop.torch_internals import version_of
from gradwood.nets.data.batch import Batch, tensors_in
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


def nonfinite_error(
    what: str, bad_weight: str | None, batches: Sequence[Batch], replay: Callable[[], object]
) -> NonFiniteError:
    """Return the error for every worker to raise. `bad_weight` was non-finite already."""
    blame, data, failure = _replayed(batches, replay)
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
    return error


def add_blame(error: BaseException, replay: Callable[[], object]) -> bool:
    """If a NaN or Inf made PyTorch or the user's own check raise, say where it was born."""
    blame = find_cause(replay, error) if may_be_guard(error) else None
    if blame is None:
        return False
    vars(error).setdefault("blame", blame)
    note = f"This may be why:\n{blame}"
    if isinstance(error, SystemExit):  # Python prints no notes of an exit
        logging.getLogger("gradwood").warning(note)
    else:
        error.add_note(note)
    return True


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
            return replay()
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
