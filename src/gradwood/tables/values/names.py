"""Column names: cleaning them, and matching them despite letter case and spaces."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from gradwood.runtime.errors import GradwoodError, Option
from gradwood.tables.values.wording import listed


def fold(name: str) -> str:
    """Return a name without case, spaces and underscores, for comparison."""
    return re.sub(r"[\s_\u200b]", "", unicodedata.normalize("NFKC", name).casefold())


def words_in(name: str) -> set[str]:
    """Return the words of a name such as `OrderID` or `order_date`, in lower case."""
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}


def clean_names(written: Iterable[object], source: str, *advice: str | Option) -> list[str]:
    """Trim the names, call a nameless column `column<position>`, and refuse duplicates."""
    positions: dict[str, int] = {}
    for position, cell in enumerate(written):
        name = str(cell).replace("\ufeff", "").strip() or f"column{position}"
        if name in positions:
            raise GradwoodError(
                f"{source} has a duplicate column name: {name!r} heads columns "
                f"{positions[name] + 1} and {position + 1}. Rename one of them",
                *advice,
                ".",
            )
        positions[name] = position
    return list(positions)


class NameIndex:
    """Finds a column by its exact name, or else by its folded one."""

    def __init__(self, names: Iterable[str], source: str) -> None:
        self._source = source
        self._exact = set(names)
        self._folded: dict[str, list[str]] = defaultdict(list)
        for name in sorted(self._exact):
            self._folded[fold(name)].append(name)

    def get(self, name: str) -> str | None:
        if name in self._exact:
            return name
        matches = self._folded.get(fold(name), [])
        if len(matches) > 1:
            raise GradwoodError(
                f"{name!r} could mean any of the columns {listed(matches)} in {self._source}. "
                "Spell it exactly, or rename one of them."
            )
        return matches[0] if matches else None
