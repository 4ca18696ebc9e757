"""Checked access to a decoded document, in which anything may be absent or of the wrong kind."""

import reprlib
import struct
from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError

MAX_INT32 = 2**31 - 1


def packed(lists: list[list[Any]], code: str) -> Array | None:
    """Return lists joined as int64 ("q") or float64 ("d"), or None if they hold anything else."""
    try:
        # Unlike NumPy, `struct` refuses strings and nested lists before it allocates.
        chunks = [struct.pack(f"{len(each)}{code}", *each) for each in lists]
    except (struct.error, OverflowError, TypeError):  # the last for an array in the list
        return None
    return np.frombuffer(b"".join(chunks), code)


class Fields:
    """One object of a document. An entry is required unless it is given a default."""

    def __init__(self, entries: Any, where: str) -> None:
        if not isinstance(entries, dict):
            raise GradwoodError(f"{where} is not an object")
        self.entries: dict[str, Any] = entries
        self.where = where

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def error(self, key: str, complaint: str) -> GradwoodError:
        return GradwoodError(f"{reprlib.repr(key)} in {self.where} {complaint}")

    def _get(self, key: str, default: Any) -> Any:
        value = self.entries.get(key, default)
        if value is None:
            raise self.error(key, "is missing")
        return value

    def child(self, key: str, default: dict[str, Any] | None = None) -> "Fields":
        return Fields(self._get(key, default), key[:40])

    def items(self, key: str, default: list[Any] | None = None) -> list[Any]:
        value = self._get(key, default)
        if not isinstance(value, list):
            raise self.error(key, "is not a list")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        return self._checked_text(key, self._get(key, default))

    def texts(self, key: str) -> list[str]:
        return [self._checked_text(key, item) for item in self.items(key, [])]

    def as_texts(self) -> dict[str, str]:
        return {self._checked_text(key, key): self.text(key) for key in self.entries}

    def _checked_text(self, key: str, value: Any) -> str:
        try:
            str.encode(value)
        except (TypeError, UnicodeEncodeError):
            raise self.error(key, f"holds {reprlib.repr(value)}, which is not text") from None
        return value

    def count(self, key: str, maximum: int = MAX_INT32, default: int | None = None) -> int:
        """Read an integer, which XGBoost usually writes as a string."""
        value = self._get(key, default)
        if isinstance(value, str) and value.isdecimal() and len(value) < 20:
            value = int(value)
        if not isinstance(value, int) or not 0 <= value <= maximum:
            raise self.error(key, f"is {reprlib.repr(value)}, not a count from 0 to {maximum}")
        return int(value)

    def integers(self, key: str, size: int | None = None, default: Any = None) -> Array:
        """Read an array of integers, of any width."""
        return self._numbers(key, "q", size, default)

    def floats(self, key: str, size: int | None = None, default: Any = None) -> Array:
        """Read an array of numbers, of any numeric type."""
        return self._numbers(key, "d", size, default)

    def _numbers(self, key: str, code: str, size: int | None, default: Any) -> Array:
        value = self._get(key, default)
        if isinstance(value, list):
            value = packed([value], code)
        elif isinstance(value, np.ndarray) and not value.size:  # of whatever type
            value = np.empty(0, code)
        if not isinstance(value, np.ndarray) or (code == "q" and value.dtype.kind == "f"):
            raise self.error(key, f"is not a list of {'integers' if code == 'q' else 'numbers'}")
        if size is not None and len(value) != size:
            raise self.error(key, f"has {len(value)} entries where {size} are expected")
        return value
