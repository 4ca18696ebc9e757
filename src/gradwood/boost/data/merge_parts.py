"""One set of columns for a table that comes in parts: batches, or the rows of several workers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gradwood.boost.data.batches import BatchedRows
from gradwood.boost.data.categories import recode
from gradwood.boost.data.convert import Features, widened
from gradwood.boost.model.model import ColumnCategories
from gradwood.matrix.forms import is_sparse, to_sparse
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError


class PartInfo(NamedTuple):
    """A part without its values. `fields` has each field's shape after the first axis."""

    shape: tuple[int, int]
    sparse: bool
    names: list[str] | None
    types: list[str] | None
    categories: ColumnCategories | None
    fields: dict[str, tuple[int, ...]]


def describe(features: Features, fields: dict[str, Array]) -> PartInfo:
    """Return what other parts need to know of this one."""
    x, shapes = features.x, {field: values.shape[1:] for field, values in fields.items()}
    shapes.pop("feature_weights", None)  # they don't go with the rows
    return PartInfo((x.shape[0], x.shape[1]), is_sparse(x), *features[1:], shapes)


def merged(parts: Sequence[PartInfo], noun: str) -> PartInfo:
    """Describe the full table. A part with no rows is ignored; a sparse one may be narrower."""
    filled = {index: part for index, part in enumerate(parts) if part.shape[0]} or {0: parts[0]}
    widest_index = max(filled, key=lambda index: (filled[index].shape[1], -index))
    widest = filled[widest_index]
    for index, part in filled.items():
        if difference := _difference(widest, part):
            raise GradwoodError(
                f"Inconsistent {difference[0]} between {noun} {widest_index} and {noun} {index}: "
                f"{difference[1]} and {difference[2]}. Give every {noun} the same columns and "
                "fields."
            )
    types, categories = widest.types, widest.categories
    if typed := [part.types for part in filled.values() if part.types]:
        kinds = zip(*typed, strict=True)
        types = [each[0] if len(set(each)) == 1 else "float" for each in kinds]
    if categories is not None:
        lists = zip(*(part.categories or () for part in filled.values()), strict=True)
        categories = tuple(map(_merged_categories, lists, widest.names or range(len(categories))))
    shape = sum(part.shape[0] for part in parts), widest.shape[1]
    sparse = any(part.sparse for part in filled.values())
    return PartInfo(shape, sparse, widest.names, types, categories, widest.fields)


def _difference(widest: PartInfo, part: PartInfo) -> tuple[str, Any, Any] | None:
    if part.shape[1] != widest.shape[1] and (not part.sparse or part.types):
        return "number of features", widest.shape[1], part.shape[1]
    if part.names != widest.names:
        pairs = zip(widest.names or ["no names"], part.names or ["no names"], strict=False)
        first, second = next((pair for pair in pairs if pair[0] != pair[1]), ("more", "fewer"))
        return "feature names", repr(first), repr(second)
    if _categorical(part) != _categorical(widest):
        return "feature types (categorical columns)", _categorical(widest), _categorical(part)
    for field in sorted({*widest.fields, *part.fields}):
        if widest.fields.get(field) != part.fields.get(field):
            return f"`{field}`", _width(widest, field), _width(part, field)
    return None


def _categorical(part: PartInfo) -> list[str]:
    return [
        str(part.names[j] if part.names else j)
        + ("" if part.categories and part.categories[j] is not None else " as codes")
        for j, kind in enumerate(part.types or ())
        if kind == "c"
    ]


def _width(part: PartInfo, field: str) -> str:
    return f"{max(part.fields[field], default=1)} column(s)" if field in part.fields else "none"


def _merged_categories(lists: Sequence[Any], name: str | int) -> tuple[Any, ...] | None:
    """Sorted lists, as pandas makes, give a sorted one; others go by first appearance."""
    if lists[0] is None:
        return None
    different = list(dict.fromkeys(each for each in lists if each is not None))
    values = dict.fromkeys(value for each in different for value in each)
    if len(set(map(type, values))) > 1:
        raise GradwoodError(
            f"Column {name!r} has text categories in some rows and integers in others. Give it "
            "the same type throughout."
        )
    return tuple(sorted(values) if all(list(c) == sorted(c) for c in different) else values)


def refuse_split_queries(outer_queries: Sequence[list[Any]]) -> None:
    """Refuse a query that runs on to the next worker, given each worker's first and last qid."""
    filled = [(rank, ids) for rank, ids in enumerate(outer_queries) if ids]
    for (rank, (_, last)), (following, (first, _)) in pairwise(filled):
        if last == first:
            raise GradwoodError(
                f"The query with qid {last!r} has rows on workers {rank} and {following}. Give "
                "each query whole to one worker."
            )


def conformed(features: Features, table: PartInfo) -> Features:
    """Return a part with the full table's width, form, names, types and codes."""
    x, width = features.x, table.shape[1]
    if not x.shape[0]:
        x = np.empty((0, width), np.float32)
    elif table.categories is not None:
        x = recode(x, features.categories, table.categories, table.names)
    if table.sparse and not is_sparse(x):
        x = (
            x.mapped(lambda block, _: block, sparse=True)
            if isinstance(x, BatchedRows)
            else to_sparse(x)
        )
    return Features(widened(x, width), table.names, table.types, table.categories)
