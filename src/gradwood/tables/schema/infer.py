"""Deciding, once, what a table's columns mean, and what to say of that."""

from collections.abc import Iterable
from functools import reduce

from gradwood.runtime.errors import GradwoodError
from gradwood.tables.schema.column import Column
from gradwood.tables.schema.column_inference import ColumnInference
from gradwood.tables.schema.encode import over_columns
from gradwood.tables.schema.schema import Schema
from gradwood.tables.store.column_scan import Scan
from gradwood.tables.store.ranges import SparseExtents
from gradwood.tables.store.table import ShardedTable
from gradwood.tables.values.wording import listed


def infer_schema(
    table: ShardedTable,
    exclude: Iterable[str] = (),
    categorical: Iterable[str] = (),
    threads: int | None = None,
    min_level_rows: int = 3,
) -> tuple[Schema, list[str]]:
    """Return the schema of every column but the excluded, and what the user should hear of it.

    Neither of them holds a cell's text that fewer than `min_level_rows` rows have.
    """
    source = table.source
    if source.sparse:
        return _sparse_schema(table, list(exclude), list(categorical))
    excluded = {source.find(name, "--drop") for name in exclude}
    forced = {source.find(name, "--categorical") for name in categorical}
    index = set.intersection(*table.workers.gather(set(source.part(0).index)))
    names = [name for name in table.names if name not in excluded]

    def decide(at: int) -> tuple[Column, ColumnInference]:
        inference = ColumnInference(Scan(table, names[at]), min_level_rows, names[at] in index)
        column = inference.as_categories() if names[at] in forced else inference.decide()
        return column, inference

    # Workers ask their questions in step, and so from one thread.
    decided = over_columns(decide, len(names), table, threads if table.workers.size == 1 else 1)
    # An index that is of no use is no column, so that a bare array need not have it.
    unused = {column.name for column, _ in decided if column.kind == "ignored"} & index
    columns = tuple(column for column, _ in decided if column.name not in unused)
    left_out: dict[str, list[str]] = {}
    for column in columns:
        if column.kind == "ignored":
            left_out.setdefault(column.reason, []).append(column.name)
    notes = [
        f"Left out {listed(names, 30)}: {reason.replace('it', 'each', len(names) > 1)}."
        for reason, names in left_out.items()
    ]
    if all(column.kind == "ignored" for column in columns):
        advice = " --categorical COL keeps a column." if columns else ""
        if any("no category with" in reason for reason in left_out):
            advice = " --set min_level_rows=1 keeps rare categories."
        raise GradwoodError(
            " ".join([f"{source.name} has no column to learn from.", *notes]) + advice
        )
    if digits := [it.name for _, it in decided if it.may_be_quantities]:
        notes.append(
            f"The digits in {listed(digits)} are stored as text, so they are read as codes. If "
            "they are quantities, give them a numeric type."
        )
    notes += [note for _, inference in decided for note in inference.notes]
    return Schema(columns, tuple(name for name in source.names if name not in unused)), notes


def _sparse_schema(
    table: ShardedTable, exclude: list[str], categorical: list[str]
) -> tuple[Schema, list[str]]:
    """Every index that occurs is a numeric column, since its absence from a row tells too."""
    source = table.source
    if categorical:
        raise GradwoodError(f"--categorical does not apply to {source.name}: LibSVM is numeric.")
    own = reduce(
        SparseExtents.merge, map(SparseExtents.of, table.sparse_blocks()), SparseExtents.none()
    )
    extents = reduce(SparseExtents.merge, table.workers.gather(own))
    columns = {
        f"f{index}": Column(f"f{index}", "numeric", missing=table.total - n, low=low, high=high)
        for index, n, low, high in zip(*(array.tolist() for array in extents), strict=True)
    }
    for name in exclude:
        if columns.pop(name, None) is None:
            source.find(name, "--drop")
    if not columns:
        raise GradwoodError(f"{source.name} has no column to learn from.")
    return Schema(tuple(columns.values()), (*source.names, *columns)), []
