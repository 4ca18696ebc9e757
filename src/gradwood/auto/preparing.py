"""Reads the training table: decides what each column means, and which rows belong together."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradwood.auto.reading import Encoding, Names, find, find_all, labelled, present
from gradwood.auto.rows import Rows
from gradwood.auto.settings import Request
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables import Source, infer_label, infer_schema, read_groups, read_times

MOST_CLASSES = 10_000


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
    """Every labelled row, encoded, with what a split needs to know.

    times  (n,) float64, or None
    """

    encoding: Encoding
    rows: Rows
    group_column: str | None
    times: Array | None
    time_column: str | None
    left_out: dict[str, str]
    notes: list[str]
    warnings: list[str]
    large: bool = False
    first_row: int = 0
    total_rows: int = 0
    fingerprint: str = ""


def prepare(source: Source, roles: Roles, request: Request, whole: bool = False) -> Prepared:
    target = find(source, roles.target, "--target") or source.default_target
    if target is None:
        raise GradwoodError(f"Name the column of {source.name} to predict with --target.")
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

    table = source.read(text=present([target, query, split_by, *categorical]))
    label, label_notes = infer_label(table, target, task)
    if len(label.classes) > MOST_CLASSES:
        raise GradwoodError(
            f"Column {target!r} has {len(label.classes):,} different values, and the limit is "
            f"{MOST_CLASSES:,} classes. Merge the rare ones or, for numbers, use --task regression."
        )
    table, labels, warnings = labelled(table, label, query, source.name)
    schema, schema_notes = infer_schema(
        table, exclude=[target, *left_out], categorical=categorical, threads=request.threads
    )
    encoding = Encoding(schema, label, weight, query)
    rows = encoding.rows(table, labels, request.threads)
    groups = rows.queries if split_by is None else read_groups(table, split_by)
    return Prepared(
        encoding,
        rows if groups is None else replace(rows, groups=_numbered(groups)),
        split_by or query,
        None if time is None else read_times(table, time),
        time,
        left_out,
        [*source.notes, *label_notes, *schema_notes],
        warnings,
        total_rows=len(rows),
    )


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


def _numbered(groups: Array) -> Array:
    """Number groups from 0 without gaps. A row that has no group is a group by itself."""
    alone = groups.max() + 1 + np.arange(len(groups))
    return np.unique(np.where(groups < 0, alone, groups), return_inverse=True)[1]
