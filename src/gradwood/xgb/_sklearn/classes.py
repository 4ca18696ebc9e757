"""A classifier's labels, and their codes 0 to K - 1."""

from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import current
from gradwood.trees.cuda import host_array


def as_labels(y: Any) -> Array:
    """Return labels as a vector, or as a matrix if each row has several."""
    if y is None:
        raise GradwoodError(
            "Invalid classes: fit requires y to be passed, but the target y is None."
        )
    labels = np.asarray(y.toarray() if hasattr(y, "toarray") else host_array(y))
    if labels.ndim not in (1, 2):
        raise GradwoodError(f"Invalid classes: y has shape {labels.shape}. Give one label per row.")
    return labels[:, 0] if labels.ndim == 2 and labels.shape[1] == 1 else labels


def find_classes(labels: Array) -> Array:
    """Return all workers' distinct labels in order. Numbers 0 to K - 1 come back as integers."""
    try:
        parts = current().gather(_distinct(labels))
        classes = _distinct(np.concatenate([part for part in parts if len(part)] or parts))
        incomplete = any(label is None or label != label for label in classes)
    except TypeError:
        incomplete = True
    if incomplete:
        raise GradwoodError(
            "Invalid classes: y contains NaN, None or a mix of types. Drop the rows that have no "
            "label, and give all labels one type."
        )
    if (
        classes.dtype.kind == "f"
        and not (np.isfinite(classes) & (classes == classes.round())).all()
    ):
        raise GradwoodError(
            "Unknown label type: continuous. Invalid classes: y holds fractions or infinity. "
            "To predict a number, use XGBRegressor."
        )
    if classes.dtype.kind in "biuf" and set(classes[:3].tolist()) in ({0}, {1}):
        classes = np.array([0, 1], classes.dtype)  # a fold of a binary problem may lack a class
    return np.arange(len(classes)) if are_codes(classes) else classes


def _distinct(labels: Array) -> Array:
    return np.unique(labels) if labels.dtype != object else _objects(sorted(set(labels)))


def _objects(values: list[Any]) -> Array:
    """Return text as objects, as pandas holds it, and numbers as numbers."""
    numeric = all(isinstance(value, int | float | np.number | np.bool_) for value in values)
    return np.array(values) if numeric else np.fromiter(values, object, len(values))


def are_codes(classes: Array) -> bool:
    """Return whether the classes are just the numbers 0 to K - 1."""
    return classes.dtype.kind in "iuf" and np.array_equal(classes, np.arange(len(classes)))


def encode(labels: Array, classes: Array, where: str) -> Array:
    """Return each label's position among the classes."""
    if labels.dtype.kind in "biuf" and classes.dtype.kind in "biuf":
        codes = np.searchsorted(classes, labels)
        codes[classes.take(codes, mode="clip") != labels] = -1
    else:
        code_of = {label: code for code, label in enumerate(classes)}
        codes = np.array([code_of.get(label, -1) for label in labels], np.intp)
    if (codes < 0).any():
        row = int(codes.argmin())
        raise GradwoodError(
            f"Invalid classes: row {row} of {where} has the label {labels.item(row)!r}, which is "
            f"not among the model's classes {classes}. Drop such rows, or split the data so that "
            "training sees every class."
        )
    return codes


def to_json(classes: Array) -> list[Any]:
    """Return the classes for a model file, which holds text, numbers and booleans."""
    values = classes.tolist()
    if classes.dtype.kind in "mM" or not all(isinstance(v, str | int | float) for v in values):
        raise GradwoodError(
            f"A model file can't hold labels such as {classes[0]!r}. Make them text or numbers, "
            "or pickle the estimator."
        )
    return values


def from_json(values: Any, count: int) -> Array:
    """Return the classes that a file lists for a model with `count` of them."""
    if not (
        isinstance(values, list)
        and len(values) in (count, 1 if count == 2 else count)
        and all(isinstance(value, str | int | float) for value in values)
    ):
        raise GradwoodError(f"The model is damaged: it does not list {count} class labels.")
    return _objects(values)
