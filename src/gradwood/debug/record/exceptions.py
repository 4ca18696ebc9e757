"""What an exception or an exit says about why a run ended."""

import dis
import re
import traceback
from types import CodeType

from gradwood.debug.record.blame import Blame
from gradwood.debug.record.frames import USER, owner_of

_NAMES_NONFINITE = re.compile(r"\b(nans?|infs?|infinity|(non-?|not )finite)\b", re.IGNORECASE)
# How PyTorch's losses, distributions and solvers refuse a NaN without naming it.
_BAD_VALUES = re.compile(
    r"between 0 and 1|invalid values|positive-definite|converge|singular|ill-conditioned"
    r"|without overflow|>= 0|non-?negative|negative dimension|illegal value"
    r"|numel\(\) == 0|with size 0$|non-zero size",  # a comparison chose nothing
    re.IGNORECASE,
)
_BAD_INDEX = re.compile(r"(index|target)\b.* out of (bounds|range)", re.IGNORECASE)
_BAD_SHAPES = re.compile(r"shape|size|dimension|dtype|\btype|device|memory", re.IGNORECASE)
_RAISE = dis.opmap["RAISE_VARARGS"]
_BUGS = (AttributeError, ImportError, LookupError, MemoryError, NameError, OSError, TypeError)


def is_deliberate(error: BaseException) -> bool:
    """Say whether it comes from an exit, or from a `raise` or `assert` in the user's own code."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    if trace is None or isinstance(error, SystemExit):
        return isinstance(error, SystemExit)
    code = trace.tb_frame.f_code
    return code.co_code[trace.tb_lasti] == _RAISE and owner_of(code.co_filename) == USER


def passes_through(error: BaseException, code: CodeType | None) -> bool:
    return any(frame.f_code is code for frame, _ in traceback.walk_tb(error.__traceback__))


def names_nonfinite(error: BaseException) -> bool:
    is_bug = isinstance(error, _BUGS) and not is_deliberate(error)
    return not is_bug and bool(_NAMES_NONFINITE.search(str(error)))


def is_symptom(error: BaseException) -> bool:
    """Say whether an error is about values, as those that a NaN causes are."""
    about_values = isinstance(error, IndexError | RuntimeError | ValueError)
    return names_nonfinite(error) or (about_values and bool(_BAD_VALUES.search(str(error))))


def is_bad_index(error: BaseException) -> bool:
    """A NaN that is cast to an integer causes this error, and so do many ordinary bugs."""
    return isinstance(error, IndexError | RuntimeError) and bool(_BAD_INDEX.search(str(error)))


def may_be_guard(error: BaseException) -> bool:
    """Say whether a program might raise this on finding a NaN, rather than from a bug."""
    if is_symptom(error) or is_bad_index(error) or is_deliberate(error):
        return True
    is_mismatch = isinstance(error, RuntimeError | ValueError) and _BAD_SHAPES.search(str(error))
    return isinstance(error, Exception) and not isinstance(error, _BUGS) and not is_mismatch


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
    frame = next((f for f in reversed(frames) if owner_of(f.filename) == USER), None)
    return Blame(
        phase="input",
        operation="a value that no traced operation computed",
        filename=frame and frame.filename,
        lineno=frame and frame.lineno,
        reached=reached_by(error),
        hint="Only PyTorch tensors can be followed back to where they were made.",
    )
