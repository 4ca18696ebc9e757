"""Reads the training table: decides what each column means, and which rows belong together."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from gradwood.auto.data import losses
from gradwood.auto.data.dataset import Rows
from gradwood.auto.data.encoder import (
    Encoding,
    Names,
    find,
    find_all,
    identities,
    labelled,
    present,
)
from gradwood.auto.data.entities import repeated_entities
from gradwood.auto.data.target import offset_of, positive_class
from gradwood.auto.data.whole_numbers import FEW_CLASSES, why_classes
from gradwood.auto.options.request import Request
from gradwood.auto.options.tasks import implies_classes
from gradwood.matrix.forms import blocks
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for, mix
from gradwood.runtime.errors import GradwoodError
from gradwood.tables import (
    Schema,
    ShardedTable,
    Source,
    infer_label,
    infer_schema,
    read_group_keys,
    read_groups,
    read_share,
    read_times,
)
from gradwood.tables.schema.migration import as_version_1
from gradwood.tables.values.wording import listed

_MAX_UNSEEN = 20


@dataclass(frozen=True)
class Roles:
    """The columns that the user has named, as they spelt them."""

    target: Any
    drop: Names
    categorical: Names
    weight: str | None
    query: str | None
    split_by: str | None
    time: str | None


@dataclass(frozen=True)
class Prepared:
    """The labelled rows, encoded, with what a split needs to know.

    times           (n,) float64, or None
    unseen_columns  those behind the rows' `identities`
    notes           on how the table was read
    remarks         on what was chosen, which changes no reading
    fingerprint     of all workers' rows and times, however they are divided
    """

    encoding: Encoding
    rows: Rows
    group_column: str | None
    times: Array | None
    time_column: str | None
    left_out: dict[str, str]
    notes: list[str]
    warnings: list[str]
    fingerprint: str
    unseen_columns: Sequence[str] = ()
    remarks: Sequence[str] = ()

    @property
    def total_rows(self) -> int:
        return self.rows.total


def prepare(
    source: Source,
    roles: Roles,
    request: Request,
    has_valid: bool = False,
    earlier: Mapping[str, bool] | None = None,
) -> Prepared:
    """Every worker calls this, and gets the same but for its rows of a large table.

    `earlier` has the columns of a version 1 checkpoint's run, and whether each was categorical.
    """
    target = find(source, roles.target, "--target") or source.default_target
    if target is None:
        raise GradwoodError(
            f"Name the column of {source.name} to predict with --target. Its columns are "
            f"{listed(source.names)}."
        )
    weight, query = find(source, roles.weight, "--weight"), find(source, roles.query, "--query")
    split_by, time = find(source, roles.split_by, "--split-by"), find(source, roles.time, "--time")
    has_own_queries = source.default_target is not None and source.has("qid")  # LibSVM
    if has_own_queries and split_by is None and request.task in (None, "ranking"):
        query = query or "qid"
    task = _checked_task(request.task, query, split_by)
    categorical = find_all(source, roles.categorical, "--categorical")
    left_out = dict.fromkeys(find_all(source, roles.drop, "--drop"), "dropped on request")
    for name, part in ((weight, "weights"), (query, "queries"), (split_by, "validation's groups")):
        if name is not None:
            left_out[name] = f"gives the {part}"
    if target in left_out or target == time:
        raise GradwoodError(f"Column {target!r} is the target, so no other flag can name it.")

    table = read_share(source, present([target, query, split_by, *categorical]))
    label, label_notes = infer_label(table, target, task)
    table, labels, warnings = labelled(table, label)
    schema, schema_notes = infer_schema(
        table,
        exclude=[target, *left_out],
        categorical=categorical,
        threads=request.threads,
        min_level_rows=request.min_level_rows,
    )
    if earlier:
        schema, schema_notes = as_version_1(schema, table, earlier), []
    encoding = Encoding(schema, label, weight, query)
    times = None if time is None else read_times(table, time)
    rows, times = encoding.rows(table, labels, request.threads, times=times)
    rows = replace(rows, groups=rows.queries if split_by is None else _groups(table, split_by))
    encoding, rows, remarks = _settle_target(encoding, rows, table, request)
    unseen: list[str] = []
    if split_by is query is None:  # or else copies of a row are held out together
        unseen = _unseen_columns(table, schema, left_out)
        rows = replace(rows, identities=identities(table, unseen))
        if time is None and not has_valid:
            warnings += repeated_entities(table, rows, target, len(encoding.label.classes))
    del table
    pa.default_memory_pool().release_unused()  # which training has better uses for
    notes = [*source.notes, *label_notes, *schema_notes]
    said = notes, warnings, _fingerprint(encoding, rows, times), unseen, remarks
    return Prepared(encoding, rows, split_by or query, times, time, left_out, *said)


def _settle_target(
    encoding: Encoding, rows: Rows, table: ShardedTable, request: Request
) -> tuple[Encoding, Rows, list[str]]:
    """Decide what the labels alone couldn't, and return the rows as the members learn them."""
    label, remarks = encoding.label, []
    if codes := label.possible_classes:
        are_classes, reason = implies_classes(request.metric), f"--metric is {request.metric}"
        if are_classes is None:
            are_classes, reason = why_classes(label.name, rows, encoding.schema.features)
        if are_classes:
            label = replace(label, task="multiclass", classes=codes)
            rows = replace(rows, labels=label.encode(table))
        if are_classes or len(codes) <= FEW_CLASSES:
            kind, other = ("classes", "regression") if are_classes else ("numbers", "multiclass")
            remarks.append(
                f"The {len(codes):,} whole numbers in {label.name!r} are read as {kind}, since "
                f"{reason}: the task is {label.task}. --task {other} gives the other reading."
            )
    encoding = replace(encoding, label=label)
    if request.version > 1:
        offset = 0.0
        if label.task in ("regression", "quantile"):
            aimed = losses.parameters_for(request.metric, label.task, rows, request.parameters)
            objective = (aimed | dict(request.parameters)).get("objective", "reg:squarederror")
            if objective in losses.SHIFT_INVARIANT and request.metric != "mape":
                offset = offset_of(rows)
        positive = positive_class(label, rows, request.positive)
        encoding = replace(encoding, positive=positive, offset=offset)
    return encoding, encoding.as_learnt(rows), remarks


def _unseen_columns(table: ShardedTable, schema: Schema, left_out: Iterable[str]) -> list[str]:
    """Return the columns in which two rows may differ though their features are equal."""
    names = [it.name for it in schema.columns if it.kind == "ignored" or it.rare]
    names = [name for name in (*left_out, *names) if name in table.names]
    return [name for name in names if table.dtype_sample(name).form != "nested"][:_MAX_UNSEEN]


def _checked_task(task: str | None, query: str | None, split_by: str | None) -> str | None:
    if query is None:
        if task == "ranking":
            raise GradwoodError("Ranking needs --query: the column that says which rows compete.")
        return task
    if task not in (None, "ranking"):
        raise GradwoodError("--query is for ranking. To keep groups together, use --split-by.")
    if split_by is not None:
        raise GradwoodError("--query already keeps each query together. Leave out --split-by.")
    return "ranking"


def _groups(table: ShardedTable, name: str) -> Array:
    """Return what `Rows.groups` holds. A row that has no group is a group by itself."""
    groups = (read_group_keys if table.large else read_groups)(table, name)
    if not table.large:
        alone = groups < 0
        groups[alone] = groups.max() + 1 + np.arange(np.count_nonzero(alone))
        return groups
    for span in table.spans():  # a position is as good as a hash: they will not coincide
        np.copyto(groups[span], table.positions(span), where=groups[span] < 0)
    return groups


def _fingerprint(encoding: Encoding, rows: Rows, times: Array | None) -> str:
    """Sum each column's bits, times a random number for each row's overall index, modulo 2**64."""
    first, key = rows.shard.first, key_for("fingerprint")
    columns = [it for it in (rows.labels, rows.weights, rows.groups, times) if it is not None]
    sums = np.zeros(len(columns) + rows.x.shape[1], np.uint64)
    for span, x in blocks(rows.x):
        odd = mix(key, np.arange(first + span.start, first + span.stop, dtype=np.uint64)) | 1
        sums[: len(columns)] += np.array(
            [mix(key, it[span].view(np.uint64)) @ odd for it in columns]
        )
        if isinstance(x, SparseRows):
            terms = mix(odd[x.rows_of_entries()], x.values.view(np.uint32).astype(np.uint64))
            np.add.at(sums[len(columns) :], x.columns, terms)
        else:
            sums[len(columns) :] += np.einsum("ij,i", x.view(np.uint32), odd)
    rows.workers.add_up(sums.view(np.int64))
    digest = hashlib.sha256(sums.tobytes())
    for names in (encoding.label.classes, *(it.categories for it in encoding.schema.columns)):
        digest.update(ascii(names).encode())
    return digest.hexdigest()[:16]
