"""Errors and warnings that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class GradwoodError(ValueError):
    """Bad input. The message names the cause, where it is, and the fix."""


class MissingExtraError(ImportError):
    """An optional dependency is not installed. The message says how to install it."""


class DataWarning(UserWarning):
    """Something about the data that casts doubt on a score or a prediction, or how it was read."""


class ReadingWarning(DataWarning):
    """How a table was read. It is logged too, so the command shows it as a note."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the nearest known name, or "" if none is near."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    nearest = get_close_matches(name.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{purpose} needs {module}, which is not installed. Install gradwood with its "
            f"'{extra}' extra: in its folder, run pip install \".[{extra}]\"."
        ) from error
