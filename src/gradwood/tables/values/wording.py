"""Formatting values, lists and counts for messages."""

from collections.abc import Callable, Sequence
from typing import Any

from gradwood.runtime.errors import Option

Advice = tuple[str | Option, ...]  # parts that end an error's message


def listed(
    names: Sequence[object], limit: int = 8, show: Callable[[Any], str] | None = None
) -> str:
    """Return the first few names or values for a message: quoted, or as `show` writes them."""
    shown = ", ".join(map(show or quoted, names[:limit]))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def quoted(value: object) -> str:
    """Return a user's value on one short line."""
    return repr(f"{value[:57]}..." if isinstance(value, str) and len(value) > 60 else value)


def counted(count: int, noun: str) -> str:
    """Return "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
