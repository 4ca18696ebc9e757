"""Reads the training table: infers its schema and target, and finds which rows belong together."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from gradwood.auto.data.dataset import Rows
from gradwood.auto.data.encoder import Encoding, drop_unlabelled, identity_hashes
from gradwood.auto.data.query_shuffle import in_query_order
from gradwood.auto.options.fit_options import FitOptions
from gradwood.auto.options.reading import find_columns
from gradwood.auto.options.settings import TrainSettings
from gradwood.auto.options.tasks import implies_classes
from gradwood.auto.prepare import losses
from gradwood.auto.prepare.entities import repeated_entities
from gradwood.auto.prepare.target import (
    are_counts,
    exposure_column,
    offset_of,
    positive_class,
    read_event,
)
from gradwood.auto.prepare.timeline import Timeline, find_timeline
from gradwood.auto.prepare.whole_numbers import FEW_CLASSES, are_class_codes
from gradwood.matrix.forms import blocks
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for, mix
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.tables import (
    Label,
    Schema,
    ShardedTable,
    Source,
    infer_label,
    infer_schema,
    read_sharded,
)
from gradwood.tables.schema.kinds.datetime import DatetimeColumn
from gradwood.tables.schema.kinds.text import TextColumn
from gradwood.tables.schema.migration import as_version_1
from gradwood.tables.schema.roles import holds_dates, read_group_keys, read_groups, read_times
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.values.wording import listed

_MAX_IDENTITY_COLUMNS = 20
_MAX_SCORES = 24  # of a text; the commonest classes have one each


@dataclass(frozen=True)
class LoadSummary:
    """`notes` say how the table was read, and `remarks` how its target was interpreted."""

    n_rows: int
    left_out: dict[str, str]
    notes: list[str]
    remarks: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class TrainingData:
    """The encoded rows, with what a split needs to know.

    identity_columns  those behind the rows' `identities`
    texts             the columns whose scores are yet to be learnt. They keep the table alive.
    fingerprint       a checksum of all workers' rows, however they are divided
    table_rows        one for each cell of the texts, if `rows` leaves some out
    """

    encoding: Encoding
    rows: Rows
    group_column: str | None
    timeline: Timeline | None
    identity_columns: Sequence[str]
    texts: Sequence[ColumnScan]
    fingerprint: str
    summary: LoadSummary
    table_rows: Rows | None = None

    @property
    def time_column(self) -> str | None:
        return self.timeline and self.timeline.column


def load_training_data(
    source: Source, options: FitOptions, settings: TrainSettings, v1_columns: Mapping[str, bool]
) -> TrainingData:
    """Every worker calls this, and gets the same but for its rows of a large table.

    To resume a version 1 checkpoint, `v1_columns` says whether each column was categorical.
    """

    def find(option: str) -> str | None:
        name = getattr(options, option)
        return None if name is None else find_columns(source, str(name), option)[0]

    if (target := find("target") or source.default_target) is None:
        request = f"Name the column of {source.name} to predict with "
        raise GradwoodError(request, Option("target"), f". Its columns are {listed(source.names)}.")
    weight, query, split_by, time = map(find, ("weight", "query", "split_by", "time"))
    exposure, event = find("exposure"), find("event")
    has_query_ids = source.default_target is not None and source.has("qid")  # LibSVM
    if has_query_ids and split_by is None and settings.task in (None, "ranking"):
        query = query or "qid"
    task = _checked_task(settings.task, query, split_by)
    if exposure is not None and task == "ranking":
        raise GradwoodError(Option("exposure"), " is for counts and amounts, not for ranking.")
    categorical = find_columns(source, options.categorical, "categorical")
    text, series = (find_columns(source, getattr(options, it), it) for it in ("text", "series"))
    categorical += series
    left_out = dict.fromkeys(find_columns(source, options.drop, "drop"), "dropped on request")
    if options.columns is not None:
        named = () if source.sparse else options.columns  # LibSVM's are whichever occur
        used = {target, *(source.find(name, Option("like")) for name in named)}
        others = [name for name in source.names if name not in used]
        left_out = dict.fromkeys(others, "not used by the model that this is like") | left_out
    roles = {"weights": weight, "queries": query, "validation's groups": split_by}
    for role, name in (roles | {"exposure": exposure, "events": event}).items():
        if name is not None:
            left_out[name] = f"gives the {role}"
    if target in (*left_out, time, *text, *series):
        raise GradwoodError(f"Column {target!r} is the target, so no other option can name it.")

    as_text = [
        name for name in (target, query, split_by, event, *categorical, *text) if name is not None
    ]
    table = read_sharded(source, as_text, reads_text=settings.version > 2)
    label, label_notes = infer_label(table, target, task or (exposure and "count"))
    table, labels, warnings = drop_unlabelled(table, label)
    if exposure is not None and task is None and not are_counts(table, labels):
        label = replace(label, task="regression")
    schema, schema_notes = infer_schema(
        table,
        exclude=[target, *left_out],
        categorical=categorical,
        threads=settings.threads,
        min_level_rows=settings.min_level_rows,
        text=text if settings.version > 2 else None,
        time=time if settings.version > 2 else None,
    )
    if v1_columns:
        schema, schema_notes = as_version_1(schema, table, v1_columns), []
    # A large table's queries move between workers, away from their text.
    has_scores = not (query and table.large)
    encoding = Encoding(_with_scores(schema, label) if has_scores else schema, label, weight, query)
    if exposure is not None:
        encoding = replace(encoding, exposure=exposure_column(table, exposure))
    if event is not None:
        encoding = replace(encoding, event=read_event(table, event, settings.positive))
    texts = [
        ColumnScan(table, it.name) for it in schema.columns if it.kind == "text" and has_scores
    ]
    times, has_dates = (None, False) if time is None else _times(table, time, schema, settings)
    rows = replace(encoding.rows(table, labels, settings.threads), times=times)
    if texts:
        first = rows.shard.first
        origins = rows.column(lambda span: np.arange(span.start, span.stop) + first, np.int64)
        rows = replace(rows, origins=origins)
    rows = in_query_order(table, rows)
    rows = replace(rows, groups=rows.queries if split_by is None else _groups(table, split_by))
    encoding, rows, remarks = _resolve_target(encoding, rows, table, settings)
    if texts and encoding.label.classes != label.classes:  # each class has a score
        encoding = replace(encoding, schema=_with_scores(schema, encoding.label))
        rows = replace(rows, x=encoding.matrix(table, settings.threads))
    timeline = None
    if time is not None:
        timeline, found = find_timeline(encoding.schema, rows, time, has_dates, series)
        remarks += found
    identifying: list[str] = []
    if split_by is query is None:  # or else copies of a row are held out together
        identifying = _identity_columns(table, schema, left_out)
        rows = replace(rows, identities=identity_hashes(table, identifying))
        if options.splits_at_random:
            warnings += repeated_entities(table, rows, target, len(encoding.label.classes))
    del table
    pa.default_memory_pool().release_unused()  # leave the memory to training
    notes, fingerprint = [*source.notes, *label_notes, *schema_notes], _fingerprint(encoding, rows)
    summary = LoadSummary(rows.total, left_out, notes, remarks, warnings)
    group = split_by or query
    return TrainingData(encoding, rows, group, timeline, identifying, texts, fingerprint, summary)


def _times(
    table: ShardedTable, name: str, schema: Schema, settings: TrainSettings
) -> tuple[Array, bool]:
    """Return the rows' times, and whether they are dates."""
    has_dates = holds_dates(table, name)
    column = next((it for it in schema.columns if it.name == name), None)
    # The schema also knows dates that are written as numbers: 20240131, or a spreadsheet's days.
    if not has_dates and isinstance(column, DatetimeColumn) and settings.version > 2:
        return column.read_all(ColumnScan.flat(table, name)), True
    return read_times(table, name), has_dates


def _with_scores(schema: Schema, label: Label) -> Schema:
    """Make room for each text's scores. They are 0 until the folds are known."""
    count = min(len(label.classes), _MAX_SCORES) if len(label.classes) > 2 else 1
    columns = (
        it.with_scores(np.zeros((len(it.vocabulary), count))) if isinstance(it, TextColumn) else it
        for it in schema.columns
    )
    return replace(schema, columns=tuple(columns))


def _resolve_target(
    encoding: Encoding, rows: Rows, table: ShardedTable, settings: TrainSettings
) -> tuple[Encoding, Rows, list[str]]:
    """Decide what the labels alone couldn't, and return the rows as the members learn them."""
    label, remarks = encoding.label, []
    if codes := label.possible_classes:
        are_classes, reason = implies_classes(settings.metric), f"--metric is {settings.metric}"
        if are_classes is None:
            are_classes, reason = are_class_codes(label.name, rows, encoding.schema.features)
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
    if settings.version > 1:
        may_shift = encoding.exposure is None and losses.is_shift_invariant(
            settings, label.task, rows
        )
        offset = offset_of(rows) if may_shift else 0.0
        positive = positive_class(label, rows, None if encoding.event else settings.positive)
        encoding = replace(encoding, positive=positive, offset=offset)
    return encoding, encoding.as_learnt(rows), remarks


def _identity_columns(table: ShardedTable, schema: Schema, left_out: Iterable[str]) -> list[str]:
    """Return the columns in which two rows may differ though their features are equal."""
    names = [column.name for column in schema.columns if column.drops_values]
    names = [name for name in (*left_out, *names) if name in table.names]
    names = [name for name in names if table.dtype_sample(name).form != "nested"]
    return names[:_MAX_IDENTITY_COLUMNS]


def _checked_task(task: str | None, query: str | None, split_by: str | None) -> str | None:
    by_query, by_group = Option("query"), Option("split_by")
    if query is None:
        if task == "ranking":
            raise GradwoodError("Ranking needs ", by_query, ", the column that groups rival rows.")
        return task
    if task not in (None, "ranking"):
        raise GradwoodError(by_query, " is for ranking. To keep groups whole, use ", by_group, ".")
    if split_by is not None:
        raise GradwoodError(by_query, " already keeps each query whole. Leave out ", by_group, ".")
    return "ranking"


def _groups(table: ShardedTable, name: str) -> Array:
    """Return what `Rows.groups` holds. A row that has no group is a group by itself."""
    if not table.large:
        groups = read_groups(table, name)
        ungrouped = groups < 0
        groups[ungrouped] = groups.max() + 1 + np.arange(np.count_nonzero(ungrouped))
        return groups
    groups = read_group_keys(table, name)
    for span in table.spans():  # a position is as good as a hash: they will not coincide
        np.copyto(groups[span], table.positions(span), where=groups[span] < 0)
    return groups


def _fingerprint(encoding: Encoding, rows: Rows) -> str:
    """Sum each column's bits, times a random number for each row's global index, modulo 2**64."""
    first, key = rows.shard.first, key_for("fingerprint")
    summed = rows.labels, rows.weights, rows.groups, rows.times, rows.durations
    columns = [values.view(np.uint64) for values in summed if values is not None]
    sums = np.zeros(len(columns) + rows.x.shape[1], np.uint64)
    for span, x in blocks(rows.x):
        odd = mix(key, np.arange(first + span.start, first + span.stop, dtype=np.uint64)) | 1
        sums[: len(columns)] += np.array([mix(key, bits[span]) @ odd for bits in columns])
        if isinstance(x, SparseRows):
            terms = mix(odd[x.rows_of_entries()], x.values.view(np.uint32).astype(np.uint64))
            np.add.at(sums[len(columns) :], x.columns, terms)
        else:
            sums[len(columns) :] += np.einsum("ij,i", x.view(np.uint32), odd)
    rows.workers.add_up(sums.view(np.int64))
    digest = hashlib.sha256(sums.tobytes())
    for names in (encoding.label.classes, *(col.categories for col in encoding.schema.columns)):
        digest.update(ascii(names).encode())
    return digest.hexdigest()[:16]
