"""Errors and warnings that users are meant to read."""

import shlex
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType
from typing import NamedTuple


class Option(NamedTuple):
    """An option that an error names, by its keyword, with the value to give it if there is one."""

    name: str
    value: object = None

    def as_keyword(self) -> str:
        return f"{self.name}=" if self.value is None else f"{self.name}={self.value!r}"

    def as_flag(self) -> str:
        name = self.name.replace("_", "-")
        if self.value is None or isinstance(self.value, bool):
            return f"--no-{name}" if self.value is False else f"--{name}"
        values = self.value if isinstance(self.value, list) else [self.value]
        if isinstance(self.value, dict):
            values = [f"{key}={value}" for key, value in self.value.items()]
        return " ".join(f"--{name} {shlex.quote(str(value))}" for value in values)


class GradwoodError(ValueError):
    """Bad input. The message names the cause, where it is, and the fix.

    The arguments are the message's parts: text, options, and errors that it passes on.
    """

    def __str__(self) -> str:
        return self.spelled(Option.as_keyword)

    def spelled(self, spell: Callable[[Option], str]) -> str:
        """Return the message, with its options as one front end spells them."""

        def text(part: object) -> str:
            if isinstance(part, GradwoodError):
                return part.spelled(spell)
            return spell(part) if isinstance(part, Option) else str(part)

        return "".join(map(text, self.args))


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
