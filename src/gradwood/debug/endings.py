"""What an exception or an exit says about why a run ended."""

import re
import traceback

from gradwood.debug.blame import Blame
from gradwood.debug.frames import USER, owner_of

_NAMES_IT = re.compile(r"\b(nans?|infs?|infinity|(non-?|not )finite)\b", re.IGNORECASE)
# How PyTorch's losses, distributions and solvers refuse a NaN without naming it.
_BAD_VALUES = re.compile(
    r"between 0 and 1|invalid values|positive-definite|converge|singular|ill-conditioned"
    r"|without overflow|>= 0",
    re.IGNORECASE,
)
_BAD_INDEX = re.compile(r"(index|target)\b.* out of (bounds|range)", re.IGNORECASE)
_BAD_SHAPES = re.compile(r"shape|size|dimension|dtype|\btype|device|memory", re.IGNORECASE)
_SLIPS = (AttributeError, ImportError, LookupError, MemoryError, NameError, OSError, TypeError)


def names_nonfinite(error: BaseException) -> bool:
    return not isinstance(error, _SLIPS) and bool(_NAMES_IT.search(str(error)))


def is_symptom(error: BaseException) -> bool:
    """Say whether an error is about values, as those that a NaN causes are."""
    about_values = isinstance(error, RuntimeError | ValueError)
    return names_nonfinite(error) or (about_values and bool(_BAD_VALUES.search(str(error))))


def is_bad_index(error: BaseException) -> bool:
    """A NaN that is cast to an integer makes one, and so does many a slip."""
    return isinstance(error, IndexError | RuntimeError) and bool(_BAD_INDEX.search(str(error)))


def may_be_guard(error: BaseException) -> bool:
    """Say whether a program might end like this on finding a NaN. A slip in its code is not so."""
    if is_symptom(error) or is_bad_index(error) or isinstance(error, SystemExit):
        return True
    is_misfit = isinstance(error, RuntimeError | ValueError) and _BAD_SHAPES.search(str(error))
    return isinstance(error, Exception) and not isinstance(error, _SLIPS) and not is_misfit


def reached_by(error: BaseException | None) -> str:
    if error is None:
        return "a check, after which nothing more was trained"
    if isinstance(error, SystemExit):
        return "a check, after which the program exited"
    return f"the code that raised {type(error).__name__}"


def blame_outside(error: BaseException) -> Blame | None:
    """For an error about a NaN that no tensor held, name the user's line that raised it."""
    if not names_nonfinite(error):
        return None
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((it for it in reversed(frames) if owner_of(it.filename) == USER), None)
    return Blame(
        phase="input",
        operation="a value that no traced operation computed",
        filename=frame and frame.filename,
        lineno=frame and frame.lineno,
        reached=reached_by(error),
        hint="Only PyTorch tensors can be followed back to where they were made.",
    )
