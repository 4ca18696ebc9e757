"""Encodes a table's features, labels, weights and queries as `Rows`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from gradwood.auto.data.dataset import Rows
from gradwood.auto.data.query_shuffle import in_query_order
from gradwood.auto.data.survival import with_events
from gradwood.matrix.batches import Batches
from gradwood.matrix.forms import Matrix, to_host
from gradwood.metrics.sums import block_sum
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import mix
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.tables import (
    Column,
    Drift,
    Label,
    Schema,
    ShardedTable,
    Source,
    read_sharded,
    read_table,
)
from gradwood.tables.schema.encode import sparse_encoder
from gradwood.tables.schema.kinds.numeric import NumericColumn
from gradwood.tables.schema.roles import read_group_keys, read_groups, read_numbers
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.values.wording import counted, listed

_WEIGHT_STEPS = 2**44  # so that the sum of a span fits in int64


class Event(NamedTuple):
    """The column that says how each survival time ended, and its class for the event."""

    label: Label
    positive: int


@dataclass(frozen=True)
class Encoding:
    """All that turns a table into rows. It is fixed at training, and saved with the model.

    positive  of two classes, the position of the one that members learn as 1
    offset    subtracted from a target that lies far from zero
    exposure  the column that the members' outputs are multiplied by
    event     for survival
    """

    schema: Schema
    label: Label
    weight: str | None = None
    query: str | None = None
    positive: int = 1
    offset: float = 0.0
    exposure: NumericColumn | None = None
    event: Event | None = None

    @property
    def learnt_classes(self) -> tuple[Any, ...]:
        """The classes in the order of the members' outputs."""
        return self.label.classes if self.positive else self.label.classes[::-1]

    @property
    def inputs(self) -> list[Column]:
        """The columns that a prediction needs."""
        used = [column for column in self.schema.columns if column.is_used]
        return [*used, self.exposure] if self.exposure else used

    @property
    def positive_class(self) -> Any:
        return self.label.classes[self.positive] if self.label.task == "binary" else None

    def as_learnt(self, rows: Rows) -> Rows:
        """Return the rows with the labels that the members learn: flipped, or less the offset."""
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
        self, table: ShardedTable, labels: Array, threads: int | None, drift: Drift | None = None
    ) -> Rows:
        """Encode a table whose rows all have labels. They stay in the table's order."""
        _check_labels(self.label, table, labels)
        queries = None if self.query is None else _queries(table, self.query)
        weights = None if self.weight is None else _weights(table, self.weight, queries)
        rows = Rows(self.matrix(table, threads, drift), labels, weights, queries, shard=table.shard)
        rows = replace(rows, source_rows=rows.column(table.positions, np.int64))
        if self.event is not None:
            codes, option = self.event.label.encode(table), Option("event", self.event.label.name)
            _require(
                table, lambda span: ~np.isnan(codes[span]), option, " needs a value in every row"
            )
            return with_events(rows, codes == self.event.positive)
        exposures = self.exposures(table, drift)
        return rows if exposures is None else _as_rates(table, rows, exposures)

    def exposures(self, table: ShardedTable, drift: Drift | None = None) -> Array | None:
        if self.exposure is None:
            return None
        values = self.exposure.read_all(ColumnScan.flat(table, self.exposure.name, "the exposure"))
        rule = f"The exposure {self.exposure.name!r} needs a number of 0 or more in every row"
        _require(table, lambda span: (values[span] >= 0) & (values[span] < 1e38), rule)
        self.exposure.check_range(values, drift)
        return values


def _as_rates(table: ShardedTable, rows: Rows, exposures: Array) -> Rows:
    """A rate that is weighted by its exposure has the Poisson likelihood of the count itself."""
    labels, weights = rows.labels, rows.weights

    def rates(span: slice) -> Array:
        with np.errstate(all="ignore"):
            return np.where(labels[span] == 0, 0, labels[span] / exposures[span])

    rule = "The target must be 0 where the exposure is"
    _require(table, lambda span: np.abs(rates(span)) < 1e38, rule)
    exposed = rows.column(lambda at: exposures[at] * (1 if weights is None else weights[at]), float)
    if not (total := block_sum(exposed, rows.workers)):
        raise GradwoodError(
            "The exposure is 0 in every row. Name another with ", Option("exposure"), "."
        )
    exposed *= rows.total / total
    return replace(rows, labels=rows.column(rates, float), weights=exposed, exposures=exposures)


def drop_unlabelled(
    table: ShardedTable, label: Label, *, unseen_ok: bool = False
) -> tuple[ShardedTable, Array, list[str]]:
    """Return the rows that have a label, their labels, and any warning."""
    labels, kept = label.encode(table, unseen_ok=unseen_ok), table.allocate(len(table), bool)
    np.equal(labels, labels, out=kept)
    count = int(np.count_nonzero(kept))
    dropped = table.total - table.workers.place(count)[1]
    if not dropped:
        return table, labels, []
    missing = "no label"
    if unseen_ok and label.classes:
        missing += f", or a class that training did not see (it saw {listed(label.classes, 4)}),"
    if dropped == table.total:
        raise GradwoodError(
            f"Every row of {table.source.name} has {missing} in column {label.name!r}."
        )
    remaining, start = table.allocate(count, np.float64), 0
    for span in table.spans():
        in_span = labels[span][kept[span]]
        remaining[start : start + len(in_span)] = in_span
        start += len(in_span)
    warning = f"Dropped {counted(dropped, 'row')} with {missing} in column {label.name!r}."
    return table.take(kept), remaining, [warning]


class Labelled(NamedTuple):
    rows: Rows
    notes: list[str]
    warnings: list[str]
    table: ShardedTable  # with the rows that have no label too


def read_labelled(
    source: Source,
    encoding: Encoding,
    threads: int | None,
    shared: bool = False,
    identity_columns: Sequence[str] = (),
    also: Sequence[str] = (),
) -> Labelled:
    """Read rows to evaluate a model on. The columns in `also` keep their spelling.

    If they are `shared`, this is a collective, and of a large table each worker gets its own rows.
    Those of `identity_columns` give the rows' `identities`, if the table has them all.
    """
    target = source.find(encoding.label.name, "the target")
    query = encoding.query and source.find(encoding.query, "the queries")
    schema, drift, notes = encoding.schema, Drift(), []
    if encoding.weight is not None and not source.has(encoding.weight):
        notes.append(f"{source.name} has no column {encoding.weight!r}, so rows weigh the same.")
        encoding = replace(encoding, weight=None)
    read = read_sharded if shared else read_table
    event = encoding.event and source.find(encoding.event.label.name, "the events")
    as_text = [name for name in (target, query, event, *also) if name]
    whole = read(source, as_text, source.trained_columns(schema))
    table, labels, warnings = drop_unlabelled(whole, encoding.label, unseen_ok=True)
    rows = encoding.as_learnt(in_query_order(table, encoding.rows(table, labels, threads, drift)))
    if all(map(source.has, identity_columns)):
        rows = replace(rows, identities=identity_hashes(table, identity_columns))
    drift = reduce(Drift.merge, table.workers.gather(drift))
    return Labelled(rows, [*source.notes, *notes], [*warnings, *drift.warnings()], whole)


def identity_hashes(table: ShardedTable, names: Sequence[str]) -> Array | None:
    """Return a hash of each row's cells in these columns, or None if there are no columns."""
    if not names:
        return None
    hashes = read_group_keys(table, names[0]).view(np.uint64)
    for name in names[1:]:
        keys = read_group_keys(table, name).view(np.uint64)
        for span in table.spans():
            hashes[span] = mix(hashes[span], keys[span])
    return hashes


def _check_labels(label: Label, table: ShardedTable, labels: Array) -> None:
    subject = f"Column {label.name!r} must"
    rule = f"{subject} hold numbers of a size below 1e38"
    _require(table, lambda span: np.abs(labels[span]) < 1e38, rule)
    if label.task in ("count", "ranking", "survival"):
        rule = f"{subject} not be negative for "
        _require(table, lambda span: labels[span] >= 0, rule, Option("task", label.task))


def _queries(table: ShardedTable, name: str) -> Array:
    queries = read_groups(table, name)
    rule = Option("query", name), " needs a value in every row"
    _require(table, lambda span: queries[span] >= 0, *rule)
    return queries


def _weights(table: ShardedTable, name: str, queries: Array | None) -> Array:
    """Return weights whose mean is 1, which the default penalties suit."""
    given, option, workers = read_numbers(table, name), Option("weight", name), table.workers
    rule = " needs a number of 0 or more"
    _require(table, lambda span: np.isfinite(given[span]) & (given[span] >= 0), option, rule)
    if not (largest := max(workers.gather(given.max(initial=0)))):
        raise GradwoodError(option, " needs some weights above 0, and all are 0.")
    if queries is not None:
        by_query = np.zeros(max(workers.gather(queries.max(initial=0))) + 1)
        np.maximum.at(by_query, queries, given)
        by_query = reduce(np.maximum, workers.gather(by_query))
        rule = " needs one value throughout each query"
        _require(table, lambda span: given[span] == by_query[queries[span]], option, rule)
    # A sum of integers is the same however the rows are divided.
    steps = ((given[span] / largest * _WEIGHT_STEPS).astype(np.int64) for span in table.spans())
    total = sum(workers.gather(sum(int(in_span.sum()) for in_span in steps)))
    weights = np.divide(given, largest, out=table.allocate(len(table), np.float64))
    return np.divide(weights, total / (_WEIGHT_STEPS * table.total), out=weights)


def _require(table: ShardedTable, valid: Callable[[slice], Array], *rule: str | Option) -> None:
    if faults := table.faults(lambda span: ~valid(span)):
        first, count = faults[0], counted(faults[1], "row")
        raise GradwoodError(*rule, f", but see {first} ({count} in all). Fix or remove them.")
