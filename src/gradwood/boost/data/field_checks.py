"""Checks of what comes with a matrix: labels, weights, margins, groups, and features' names."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gradwood.boost.data import frames
from gradwood.boost.data.convert import to_float32
from gradwood.boost.model.model import FEATURE_TYPES
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.errors import GradwoodError, suggest
from gradwood.trees.cuda import host_array

_BOUNDS = ("label_lower_bound", "label_upper_bound")
FLOAT_FIELDS = ("label", "weight", "base_margin", *_BOUNDS, "feature_weights")


def check_field(field: str, known: Sequence[str] = FLOAT_FIELDS) -> None:
    if field not in known:
        raise GradwoodError(
            f"Unknown field {field!r}; the fields are {', '.join(known)}.{suggest(field, known)}"
        )


def float_field(field: str, values: Any, n_rows: int) -> Array | None:
    """Return a checked, read-only copy, or None if empty. Labels and margins have two axes."""
    check_field(field)
    array = np.atleast_1d(_numbers(field, values))
    if array.size == 0:
        return read_only(np.empty((0, 1)), np.float32) if field == "label" and not n_rows else None
    if field in ("label", "base_margin"):
        if field == "label":
            fits = len(array) == n_rows or n_rows == array.ndim == 1
        else:  # its exact shape is checked against the model that uses it
            fits = n_rows > 0 and array.size % n_rows == 0
        if array.ndim > 2 or not fits:
            raise _wrong_size(field, array.shape, f"{n_rows} rows")
        if array.ndim == 1:
            array = array.reshape(n_rows, -1)
    elif field in _BOUNDS and array.size != n_rows:
        raise _wrong_size(field, array.shape, f"{n_rows} rows")
    elif array.size != max(array.shape):
        raise _wrong_size(field, array.shape, "a single column")
    else:
        array = array.reshape(-1)

    if field in _BOUNDS:
        _refuse(field, np.isnan(array), "NaN")
    else:
        _refuse(field, ~np.isfinite(array), "NaN, infinity or a value too large for float32")
    if "weight" in field:
        _refuse(field, array < 0, "a negative value", "Weights must be positive or zero.")
    copy = scratch.zeros(array.shape, np.float32)
    copy[...] = array
    return read_only(copy, np.float32)


def _numbers(field: str, values: Any) -> Array:
    values = host_array(values)
    if hasattr(values, "toarray"):
        return to_float32(values.toarray(), field)
    if isinstance(getattr(values, "dtype", None), np.dtype) or not frames.is_frame(values):
        return to_float32(values, field)
    if getattr(getattr(values, "dtype", None), "name", "") == "category":
        return to_float32(np.asarray(values), field)
    try:
        return frames.read_frame(values, enable_categorical=False)[0]
    except GradwoodError as error:
        raise GradwoodError(
            f"{field} must be numbers, not text, categories or dates. Number any classes from 0."
        ) from error


def _refuse(field: str, bad: Array, what: str, fix: str = "Drop or correct those rows.") -> None:
    if bad.any():
        rows = np.nonzero(bad)[0]
        raise GradwoodError(
            f"{field.capitalize()} contains {what} in {len(rows)} of {bad.size} entries (first at "
            f"position {rows[0]}). {fix}"
        )


def _wrong_size(field: str, shape: tuple[int, ...], expected: str) -> GradwoodError:
    return GradwoodError(f"Invalid size for `{field}`: its shape is {shape}; expected {expected}.")


def bounds_from_sizes(sizes: Any) -> Array | None:
    """Return where each group starts, and where the last one ends."""
    sizes = np.asarray(sizes).reshape(-1)
    if sizes.dtype.kind not in "iuf" or not np.all((sizes >= 0) & (sizes % 1 == 0)):
        raise GradwoodError("group must hold the number of rows in each query, as whole numbers.")
    if sizes.size == 0:
        return None
    return read_only(np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)]), np.int64)


def bounds_from_queries(qid: Any, n_rows: int) -> Array | None:
    """Return the bounds of the runs of equal query ids."""
    qid = np.asarray(qid).reshape(-1)
    if qid.size == 0:
        return None
    if qid.size != n_rows:
        raise _wrong_size("qid", qid.shape, f"{n_rows} rows")
    if not (ascending := qid[1:] >= qid[:-1]).all():
        raise GradwoodError(
            "qid must be sorted in non-decreasing order along with the data, but it falls at row "
            f"{ascending.argmin() + 1}. Sort the rows by their query."
        )
    starts = np.flatnonzero(qid[1:] != qid[:-1]) + 1
    return read_only(np.concatenate([[0], starts, [n_rows]]), np.int64)


def checked_names(names: Any, n_features: int | None, forbidden: str = "[]<") -> list[str] | None:
    """Return feature names as a list, or None if there are none."""
    listed = _one_for_each("feature names", names, n_features)
    for name in listed:
        if not isinstance(name, str) or any(sign in name for sign in forbidden):
            raise GradwoodError(
                f"feature_names must be string, and may not contain [, ] or <. Rename {name!r}."
            )
    if len(set(listed)) < len(listed):
        repeated = [name for name, count in Counter(listed).items() if count > 1]
        raise GradwoodError(f"feature_names must be unique. Duplicates found: {repeated}.")
    return [str(name) for name in listed] or None


def checked_types(types: Any, n_features: int | None) -> list[str] | None:
    """Return feature types as a list, or None if there are none."""
    listed = _one_for_each("feature types", types, n_features)
    for kind in listed:
        if kind not in FEATURE_TYPES:
            raise GradwoodError(
                f"All feature_types must be one of {', '.join(FEATURE_TYPES)}; {kind!r} is not."
            )
    return [str(kind) for kind in listed] or None


def _one_for_each(what: str, values: Any, n_features: int | None) -> list[Any]:
    if values is None:
        return []
    if not isinstance(values, Iterable):
        raise TypeError(f"Expecting a sequence of strings for {what}, got {type(values).__name__}.")
    listed = [values] if isinstance(values, str) else list(values)
    if listed and n_features is not None and len(listed) != n_features:
        raise GradwoodError(
            f"{what} must have the same length as the number of data columns, "
            f"expected {n_features}, got {len(listed)}."
        )
    return listed
