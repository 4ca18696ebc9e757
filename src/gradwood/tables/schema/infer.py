"""Inferring a table's schema, with notes for the user."""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce

from gradwood.runtime.errors import GradwoodError, Option
from gradwood.tables.convert.locale import are_bare_digits
from gradwood.tables.schema.categories import holds_codes
from gradwood.tables.schema.column import Column, InferenceContext, UnusableColumn
from gradwood.tables.schema.encode import map_columns
from gradwood.tables.schema.kinds.categorical import CategoricalColumn
from gradwood.tables.schema.kinds.ignored import IgnoredColumn
from gradwood.tables.schema.kinds.numeric import NumericColumn
from gradwood.tables.schema.kinds.registry import KINDS
from gradwood.tables.schema.kinds.text import TextColumn
from gradwood.tables.schema.schema import Schema
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.store.ranges import SparseRanges
from gradwood.tables.store.table import ShardedTable
from gradwood.tables.values.wording import listed


def infer_schema(
    table: ShardedTable,
    exclude: Iterable[str] = (),
    categorical: Iterable[str] = (),
    threads: int | None = None,
    min_level_rows: int = 3,
    text: Iterable[str] | None = (),
    time: str | None = None,
) -> tuple[Schema, list[str]]:
    """Return the schema of every column but the excluded, and notes on it.

    Neither of them holds a cell's text that fewer than `min_level_rows` rows have. The columns in
    `text` are read as text; if it is None, no column is.
    """
    source = table.source
    if source.sparse:
        for flag, given in {"categorical": categorical, "text": text}.items():
            if list(given or ()):
                problem = f" does not apply to {source.name}: LibSVM is numeric."
                raise GradwoodError(Option(flag), problem)
        return _sparse_schema(table, list(exclude)), []
    excluded = {source.find(name, Option("drop")) for name in exclude}
    forced = {source.find(name, Option("categorical")) for name in categorical}
    texts = {source.find(name, Option("text")) for name in text or ()}
    index = set.intersection(*table.workers.gather(set(source.part(0).index)))
    names = [name for name in table.names if name not in excluded]

    def infer(at: int) -> tuple[Column, InferenceContext]:
        name = names[at]
        is_named = name in forced or name in texts
        scan = ColumnScan.flat(table, name) if is_named else ColumnScan(table, name)
        form = "category" if is_named else _form(scan, name == time)
        flags = name in index, name in forced
        context = InferenceContext(
            scan, form, min_level_rows, *flags, text is not None, name == time
        )
        try:
            if name in texts and (column := TextColumn.infer(context, forced=True)):
                return column, context
            if name in forced:
                return CategoricalColumn.infer(context, forced=True), context
            return next(filter(None, (kind.infer(context) for kind in KINDS))), context
        except UnusableColumn as reason:
            return IgnoredColumn(name, str(reason)), context

    # Workers must make their collective calls in the same order, and so from one thread.
    inferred = map_columns(infer, len(names), table, threads if table.workers.size == 1 else 1)
    # An ignored index is no column, so that a bare array need not have it.
    unused = {column.name for column, _ in inferred if not column.is_used} & index
    columns = tuple(column for column, _ in inferred if column.name not in unused)
    left_out = defaultdict(list)
    for column in columns:
        if isinstance(column, IgnoredColumn):
            left_out[column.reason].append(column.name)
    notes = [
        f"Left out {listed(names, 30)}: {reason.replace('it', 'each', len(names) > 1)}."
        for reason, names in left_out.items()
    ]
    if not any(column.is_used for column in columns):
        problem = " ".join([f"{source.name} has no column to learn from.", *notes])
        if any("no category with" in reason for reason in left_out):
            option = Option("set", {"min_level_rows": 1})
            raise GradwoodError(problem, " ", option, " keeps rare categories.")
        advice = (
            " ",
            Option("categorical", "COL"),
            " or ",
            Option("text", "COL"),
            " keeps a column.",
        )
        raise GradwoodError(problem, *advice if columns else ())
    if digits := [column.name for column, context in inferred if context.may_be_quantities]:
        notes.append(
            f"The digits in {listed(digits)} are stored as text, so they are read as codes. If "
            "they are quantities, give them a numeric type."
        )
    notes += [note for _, context in inferred for note in context.notes]
    return Schema(columns, tuple(name for name in source.names if name not in unused)), notes


def _form(scan: ColumnScan, is_time: bool) -> str:
    if scan.form in ("text", "number") and are_bare_digits(scan, is_time):
        return "date digits"
    return "codes" if scan.form == "text" and holds_codes(scan) else scan.form


def _sparse_schema(table: ShardedTable, exclude: list[str]) -> Schema:
    """Every index that occurs is a numeric column, since its absence from a row informs too."""
    source = table.source
    blocks = map(SparseRanges.of, table.sparse_blocks())
    local = reduce(SparseRanges.merge, blocks, SparseRanges.empty())
    ranges = reduce(SparseRanges.merge, table.workers.gather(local))
    columns = {
        f"f{index}": NumericColumn(f"f{index}", missing=table.total - n, low=low, high=high)
        for index, n, low, high in zip(*(array.tolist() for array in ranges), strict=True)
    }
    for name in exclude:
        if columns.pop(name, None) is None:
            source.find(name, Option("drop"))
    if not columns:
        raise GradwoodError(f"{source.name} has no column to learn from.")
    return Schema(tuple(columns.values()), (*source.names, *columns))
