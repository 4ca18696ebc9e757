"""From the user's table to labelled rows: which column plays which part, and what it holds."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np

from gradwood.auto.rows import Rows
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, suggest
from gradwood.runtime.keyed import key_for, uniforms
from gradwood.tables import (
    Drift,
    Label,
    ReadOptions,
    Schema,
    Source,
    Table,
    open_source,
    read_groups,
    read_numbers,
)
from gradwood.tables.names import counted
from gradwood.trees.matrix import Matrix, SparseRows

Names = str | Iterable[str]


class Reading(TypedDict, total=False):
    """The keywords that settle what a file cannot say of itself. docs/data.md explains them."""

    sheet: str | None
    encoding: str | None
    delimiter: str | None
    no_header: bool
    skip_rows: int | None
    decimal: str | None
    date_order: str | None


@dataclass(frozen=True)
class Encoding:
    """All that turns a table into rows. It is fixed at training, and saved with the model."""

    schema: Schema
    label: Label
    weight: str | None = None
    query: str | None = None

    def matrix(self, table: Table, threads: int | None, drift: Drift | None = None) -> Matrix:
        x = self.schema.encode(table, drift=drift, threads=threads)
        return x if isinstance(x, np.ndarray) else SparseRows(*x)

    def rows(
        self, table: Table, labels: Array, threads: int | None, drift: Drift | None = None
    ) -> Rows:
        """Encode a table whose rows all have labels, and lie in the order of their queries."""
        _check_labels(self.label, table, labels)
        queries = None if self.query is None else read_groups(table, self.query)
        weights = None if self.weight is None else _weights(table, self.weight, queries)
        return Rows(self.matrix(table, threads, drift), labels, weights, queries)


def opened(table: Any, reading: Reading, threads: int | None) -> AbstractContextManager[Source]:
    if unknown := sorted(reading.keys() - Reading.__annotations__):
        hint = suggest(unknown[0], Reading.__annotations__)
        raise TypeError(f"Unexpected keyword argument {unknown[0]!r}.{hint}")
    options: dict[str, Any] = dict(reading)
    header = not options.pop("no_header", False)
    return open_source(table, ReadOptions(header=header, **options), threads)


def find_all(source: Source, names: Names, flag: str) -> list[str]:
    return [source.find(name, flag) for name in ([names] if isinstance(names, str) else names)]


def find(source: Source, name: Any, flag: str) -> str | None:
    return None if name is None else source.find(str(name), flag)


def labelled(
    table: Table, label: Label, query: str | None, source_name: str, *, unseen_ok: bool = False
) -> tuple[Table, Array, list[str]]:
    """Return the rows that have a label, with each query's together; their labels; any warning."""
    labels = label.encode(table, unseen_ok=unseen_ok)
    kept = np.flatnonzero(~np.isnan(labels))
    lack = "no label" + (", or a class that training did not see," if unseen_ok else "")
    if not len(kept):
        raise GradwoodError(f"Every row of {source_name} has {lack} in column {label.name!r}.")
    dropped = len(labels) - len(kept)
    warnings = [f"Dropped {counted(dropped, 'row')} with {lack} in column {label.name!r}."]
    if query is not None:
        queries = read_groups(table, query)[kept]
        _require(queries >= 0, table.take(kept), f"--query {query!r} needs a value in every row")
        # Shuffled within each query, since ties keep their order and files often list best first.
        kept = kept[np.lexsort((uniforms(key_for("ties"), kept), queries))]
    elif not dropped:
        return table, labels, []
    return table.take(kept), labels[kept], warnings if dropped else []


def read_labelled(
    source: Source, encoding: Encoding, threads: int | None, shared: bool = False
) -> tuple[Rows, list[str], list[str]]:
    """Return rows to judge a model by, with the notes and warnings from reading them."""
    target = source.find(encoding.label.name, "The target")
    query = find(source, encoding.query, "The query column")
    notes = []
    if encoding.weight is not None and not source.has(encoding.weight):
        notes.append(f"{source.name} has no column {encoding.weight!r}, so rows weigh the same.")
        encoding = replace(encoding, weight=None)
    matched = source.match(encoding.schema)
    spelt = [
        matched[column.name]
        for column in encoding.schema.columns
        if column.name in matched and (column.kind != "numeric" or column.decimal == ",")
    ]
    table = source.read(text=present([target, query, *spelt]))
    table, labels, warnings = labelled(table, encoding.label, query, source.name, unseen_ok=True)
    drift = Drift()
    rows = encoding.rows(table, labels, threads, drift)
    return rows, [*source.notes, *notes], [*warnings, *drift.warnings()]


def present(names: Sequence[str | None]) -> list[str]:
    return [name for name in names if name is not None]


def _check_labels(label: Label, table: Table, labels: Array) -> None:
    subject = f"Column {label.name!r}"
    _require(np.abs(labels) < 1e38, table, f"{subject} must hold numbers of a size below 1e38")
    if label.task in ("count", "ranking"):
        _require(labels >= 0, table, f"{subject} must not be negative for --task {label.task}")


def _weights(table: Table, name: str, queries: Array | None) -> Array:
    weights = read_numbers(table, name)
    rule = f"--weight {name!r} needs"
    _require(np.isfinite(weights) & (weights >= 0), table, f"{rule} a number of 0 or more")
    if not weights.any():
        raise GradwoodError(f"{rule} some weights above 0, and all are 0.")
    if queries is not None:
        steady = (np.diff(weights) == 0) | (np.diff(queries) != 0)
        _require(np.append(True, steady), table, f"{rule} one value throughout each query")
    weights = weights / weights.max()
    return weights / weights.mean()  # the default penalties suit weights near 1


def _require(valid: Array, table: Table, rule: str) -> None:
    if not valid.all():
        first, count = table.where(int(valid.argmin())), counted(int((~valid).sum()), "row")
        raise GradwoodError(f"{rule}, but see {first} ({count} in all). Mend or remove them.")
