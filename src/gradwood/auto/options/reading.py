"""The keywords that say how to read a table, and the options that name its columns."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, TypedDict

from gradwood.runtime.errors import Option, suggest
from gradwood.tables import ReadOptions, Source, open_source

Names = str | Iterable[str]


class Reading(TypedDict, total=False):
    """See docs/reference/files.md."""

    sheet: str | None
    encoding: str | None
    delimiter: str | None
    no_header: bool
    skip_rows: int | None
    decimal: str | None
    date_order: str | None


def check_keywords(reading: Reading, others: Iterable[str] = (), advice: str = "") -> None:
    """Refuse a keyword that is not for reading. `others` are the caller's named parameters."""
    if unknown := sorted(reading.keys() - Reading.__annotations__):
        hint = suggest(unknown[0], [*Reading.__annotations__, *others])
        raise TypeError(f"Unexpected keyword argument {unknown[0]!r}.{advice or hint}")


def open_table(table: Any, reading: Reading, threads: int | None) -> AbstractContextManager[Source]:
    check_keywords(reading)
    options: dict[str, Any] = dict(reading)
    header = not options.pop("no_header", False)
    return open_source(table, ReadOptions(header=header, **options), threads)


def find_columns(source: Source, names: Names, option: str) -> list[str]:
    """Return the source's spelling of the column names that were given to an option."""
    names = [names] if isinstance(names, str) else names
    return [source.find(name, Option(option)) for name in names]
