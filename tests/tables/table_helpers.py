"""Training and scoring as far as the matrix, in one call each."""

import csv
from typing import NamedTuple

import numpy as np
import openpyxl

from gradwood.tables import (
    Drift,
    Label,
    ReadOptions,
    Schema,
    infer_label,
    infer_schema,
    open_source,
    read_batches,
    read_table,
)


class Trained(NamedTuple):
    schema: Schema
    x: np.ndarray
    label: Label | None
    y: np.ndarray | None
    notes: str


def train(data, target=None, categorical=(), task=None, min_level_rows=1, **options):
    """Every level is kept unless a test says otherwise, since most tables here have few rows."""
    roles = [] if target is None else [target]
    with open_source(data, ReadOptions(**options)) as source:
        table = read_table(source, [*roles, *categorical])
        label, y, notes = None, None, []
        if target is not None:
            label, notes = infer_label(table, target, task)
            y = label.encode(table)
        schema, more = infer_schema(table, roles, categorical, min_level_rows=min_level_rows)
        return Trained(
            schema, schema.encode(table), label, y, " ".join(source.notes + notes + more)
        )


def score(schema, data, drift: Drift | None = None, rows=None, **options):
    with open_source(data, ReadOptions(**options)) as source:
        batches = read_batches(source, schema, rows=rows)
        return np.vstack([schema.encode(batch, drift) for batch in batches])


def write(folder, content, name="data.csv"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def one_column(folder, cells, name="x", delimiter=","):
    """Return a file with these cells beside a column of two letters."""
    lines = [f'"{cell}"{delimiter}{"ab"[at % 2]}' for at, cell in enumerate(cells)]
    lines = [line.replace('"NA"', "NA") for line in lines]  # with quotes it is not missing
    return write(folder, "\n".join([f"{name}{delimiter}other", *lines]))


def columns_of(data, schema=None, **options):
    """Return every column as a list of what was read, and the notes. A schema means scoring."""
    with open_source(data, ReadOptions(**options)) as source:
        tables = list(read_batches(source, schema, text=source.names))
        names = tables[0].names
        found = {name: [c for it in tables for c in it.column(name).to_pylist()] for name in names}
        return found, source.notes


def save_rows(folder, rows, suffix):
    """Save rows of cells as a CSV or a workbook. None is missing."""
    path = folder / f"rows{suffix}"
    if suffix == ".csv":
        with path.open("w", newline="") as stream:
            csv.writer(stream).writerows(rows)
    else:
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(list(row))
        book.save(path)
    return path
