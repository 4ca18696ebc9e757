"""From the user's table to labelled rows: which column plays which part, and what it holds."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypedDict

import numpy as np

from gradwood.auto.data.dataset import Rows
from gradwood.auto.data.query_shuffle import in_query_order
from gradwood.matrix.batches import Batches
from gradwood.matrix.forms import Matrix, to_host
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import mix
from gradwood.runtime.errors import GradwoodError, suggest
from gradwood.tables import (
    Drift,
    Label,
    ReadOptions,
    Schema,
    ShardedTable,
    Source,
    open_source,
    read_group_keys,
    read_groups,
    read_numbers,
    read_share,
    read_table,
)
from gradwood.tables.schema.encode import sparse_encoder
from gradwood.tables.values.wording import counted, listed

Names = str | Iterable[str]

_WEIGHT_STEPS = 2**44  # so that the sum of a span fits in int64


class Reading(TypedDict, total=False):
    """The keywords that say how to read a file. See docs/reference/files.md."""

    sheet: str | None
    encoding: str | None
    delimiter: str | None
    no_header: bool
    skip_rows: int | None
    decimal: str | None
    date_order: str | None


@dataclass(frozen=True)
class Encoding:
    """All that turns a table into rows. It is fixed at training, and saved with the model.

    positive  of two classes, the position of the one that members learn as 1
    offset    subtracted from a target that lies far from zero
    """

    schema: Schema
    label: Label
    weight: str | None = None
    query: str | None = None
    positive: int = 1
    offset: float = 0.0

    @property
    def learnt_classes(self) -> tuple[Any, ...]:
        """The classes by the members' numbers for them."""
        return self.label.classes if self.positive else self.label.classes[::-1]

    @property
    def positive_class(self) -> Any:
        return self.label.classes[self.positive] if self.label.task == "binary" else None

    def as_learnt(self, rows: Rows) -> Rows:
        """Turn the label's own numbers into those that the members learn."""
        if self.positive and not self.offset:
            return rows
        sign, shift = (1, -self.offset) if self.positive else (-1, 1)
        labels = rows.column(lambda span: sign * rows.labels[span] + shift, np.float64)
        return replace(rows, labels=labels)

    def matrix(
        self, table: ShardedTable, threads: int | None, drift: Drift | None = None
    ) -> Matrix:
        if not (table.large and table.source.sparse):
            return self.schema.encode(table, drift=drift, threads=threads)
        encode = sparse_encoder(self.schema, table.source.name)
        shape = len(table), len(self.schema.features)
        return to_host(
            Batches(shape, lambda: map(encode, table.sparse_blocks()), True, scratch.folder())
        )

    def rows(
        self,
        table: ShardedTable,
        labels: Array,
        threads: int | None,
        drift: Drift | None = None,
        times: Array | None = None,
    ) -> tuple[Rows, Array | None]:
        """Encode a table whose rows all have labels. Their times keep in step with them."""
        _check_labels(self.label, table, labels)
        queries = None if self.query is None else _queries(table, self.query)
        weights = None if self.weight is None else _weights(table, self.weight, queries)
        rows = Rows(self.matrix(table, threads, drift), labels, weights, queries, shard=table.shard)
        return (rows, times) if queries is None else in_query_order(table, rows, times)


def check_keywords(reading: Reading, others: Iterable[str] = (), advice: str = "") -> None:
    """Refuse a keyword that is not for reading. `others` are the function's own."""
    if unknown := sorted(reading.keys() - Reading.__annotations__):
        hint = suggest(unknown[0], [*Reading.__annotations__, *others])
        raise TypeError(f"Unexpected keyword argument {unknown[0]!r}.{advice or hint}")


def opened(table: Any, reading: Reading, threads: int | None) -> AbstractContextManager[Source]:
    check_keywords(reading)
    options: dict[str, Any] = dict(reading)
    header = not options.pop("no_header", False)
    return open_source(table, ReadOptions(header=header, **options), threads)


def find_all(source: Source, names: Names, flag: str) -> list[str]:
    return [source.find(name, flag) for name in ([names] if isinstance(names, str) else names)]


def find(source: Source, name: Any, flag: str) -> str | None:
    return None if name is None else source.find(str(name), flag)


def labelled(
    table: ShardedTable, label: Label, *, unseen_ok: bool = False
) -> tuple[ShardedTable, Array, list[str]]:
    """Return the rows that have a label, their labels, and any warning."""
    labels, kept = label.encode(table, unseen_ok=unseen_ok), table.allocate(len(table), bool)
    np.equal(labels, labels, out=kept)
    count = int(np.count_nonzero(kept))
    dropped = table.total - table.workers.place(count)[1]
    if not dropped:
        return table, labels, []
    lack = "no label"
    if unseen_ok and label.classes:
        lack += f", or a class that training did not see (it saw {listed(label.classes, 4)}),"
    if dropped == table.total:
        raise GradwoodError(
            f"Every row of {table.source.name} has {lack} in column {label.name!r}."
        )
    left, at = table.allocate(count, np.float64), 0
    for span in table.spans():
        own = labels[span][kept[span]]
        left[at : at + len(own)] = own
        at += len(own)
    warning = f"Dropped {counted(dropped, 'row')} with {lack} in column {label.name!r}."
    return table.take(kept), left, [warning]


def read_labelled(
    source: Source,
    encoding: Encoding,
    threads: int | None,
    shared: bool = False,
    unseen_columns: Sequence[str] = (),
) -> tuple[Rows, list[str], list[str]]:
    """Return rows to judge a model by, with the notes and warnings from reading them.

    If they are `shared`, this is a collective, and of a large table each worker gets its own rows.
    Those of `unseen_columns` give the rows' `identities`, if the table has them all.
    """
    target = source.find(encoding.label.name, "the target")
    query = find(source, encoding.query, "the queries")
    notes = []
    if encoding.weight is not None and not source.has(encoding.weight):
        notes.append(f"{source.name} has no column {encoding.weight!r}, so rows weigh the same.")
        encoding = replace(encoding, weight=None)
    matched = source.match(encoding.schema)
    trained = {matched[it.name]: it for it in encoding.schema.columns if it.name in matched}
    spelt = [name for name, it in trained.items() if it.kind != "numeric" or it.decimal == ","]
    read = read_share if shared else read_table
    table = read(source, present([target, query, *spelt]), trained)
    table, labels, warnings = labelled(table, encoding.label, unseen_ok=True)
    drift = Drift()
    rows = encoding.as_learnt(encoding.rows(table, labels, threads, drift)[0])
    if all(map(source.has, unseen_columns)):
        rows = replace(rows, identities=identities(table, unseen_columns))
    drift = reduce(Drift.merge, table.workers.gather(drift))
    return rows, [*source.notes, *notes], [*warnings, *drift.warnings()]


def identities(table: ShardedTable, names: Sequence[str]) -> Array | None:
    """Return a hash of each row's cells in these columns, or None if there are no columns."""
    if not names:
        return None
    found = read_group_keys(table, names[0]).view(np.uint64)
    for name in names[1:]:
        keys = read_group_keys(table, name).view(np.uint64)
        for span in table.spans():
            found[span] = mix(found[span], keys[span])
    return found


def present(names: Sequence[str | None]) -> list[str]:
    return [name for name in names if name is not None]


def _check_labels(label: Label, table: ShardedTable, labels: Array) -> None:
    subject = f"Column {label.name!r} must"
    rule = f"{subject} hold numbers of a size below 1e38"
    _require(table, lambda span: np.abs(labels[span]) < 1e38, rule)
    if label.task in ("count", "ranking"):
        rule = f"{subject} not be negative for --task {label.task}"
        _require(table, lambda span: labels[span] >= 0, rule)


def _queries(table: ShardedTable, name: str) -> Array:
    queries = read_groups(table, name)
    _require(table, lambda span: queries[span] >= 0, f"--query {name!r} needs a value in every row")
    return queries


def _weights(table: ShardedTable, name: str, queries: Array | None) -> Array:
    """Return weights whose mean is 1, which the default penalties suit."""
    given, rule, workers = read_numbers(table, name), f"--weight {name!r} needs", table.workers
    _require(
        table,
        lambda span: np.isfinite(given[span]) & (given[span] >= 0),
        f"{rule} a number of 0 or more",
    )
    if not (most := max(workers.gather(given.max(initial=0)))):
        raise GradwoodError(f"{rule} some weights above 0, and all are 0.")
    if queries is not None:
        highest = np.zeros(max(workers.gather(queries.max(initial=0))) + 1)
        np.maximum.at(highest, queries, given)
        highest = reduce(np.maximum, workers.gather(highest))
        _require(
            table,
            lambda span: given[span] == highest[queries[span]],
            f"{rule} one value throughout each query",
        )
    # A sum of integers is the same however the rows are divided.
    own = sum(
        int((given[it] / most * _WEIGHT_STEPS).astype(np.int64).sum()) for it in table.spans()
    )
    mean = sum(workers.gather(own)) / (_WEIGHT_STEPS * table.total)
    weights = np.divide(given, most, out=table.allocate(len(table), np.float64))
    return np.divide(weights, mean, out=weights)


def _require(table: ShardedTable, valid: Callable[[slice], Array], rule: str) -> None:
    if faults := table.faults(lambda span: ~valid(span)):
        first, count = faults[0], counted(faults[1], "row")
        raise GradwoodError(f"{rule}, but see {first} ({count} in all). Mend or remove them.")
