"""Matching a table's columns to the model's, and taking a new model's from its first table."""

from typing import Any

import numpy as np

from gradwood.boost.data.categories import ColumnCategories, recode
from gradwood.boost.data.convert import Features, widened
from gradwood.boost.model.model import ModelData
from gradwood.runtime.errors import GradwoodError


def adopt_columns(model: ModelData, features: Features) -> None:
    """Give a model that has learned nothing the columns of a table."""
    n_features = model.n_features = features.x.shape[1]
    for field, given in (("feature_names", features.names), ("feature_types", features.types)):
        kept = getattr(model, field)
        setattr(model, field, list(given or (kept if len(kept) == n_features else ())))
    model.categories = [_stored(column) for column in features.categories or ()]


def _stored(column: tuple[Any, ...] | None) -> Any:
    if column is None:
        return None
    return np.array(column) if column and isinstance(column[0], int) else list(column)


def categories_of(model: ModelData) -> ColumnCategories | None:
    """Return a model's categories in the form that tables have them."""
    columns = tuple(
        None if names is None else tuple(names if isinstance(names, list) else names.tolist())
        for names in model.categories
    )
    return columns if any(column is not None for column in columns) else None


def align(
    features: Features,
    model: ModelData,
    known: ColumnCategories | None,
    check_names: bool = True,
    narrow: bool = True,
) -> Features:
    """Return a table with the model's columns and codes. If `narrow`, the last may be absent."""
    x, names, types, given = features
    if check_names and other_names(features, model):
        raise _mismatch(model.feature_names, names or [])
    if x.shape[1] > model.n_features or (x.shape[1] < model.n_features and not narrow):
        raise wrong_width(model, x.shape[1])
    if known is None and given and model.feature_types and "c" not in model.feature_types:
        known = (None,) * model.n_features  # trained on numbers, which codes must not pass for
    # Without names for its categories, a table that calls a column categorical holds codes.
    if known is not None and (given is not None or (types is not None and "c" not in types)):
        x = recode(x, given, known, names)
    if x.shape[1] < model.n_features:
        # Prediction reads absent columns as missing, and only a sparse table may train so.
        return Features(widened(x, model.n_features), None, model.feature_types or None)
    return Features(x, names, types or model.feature_types or None)


def other_names(features: Features, model: ModelData) -> bool:
    """Return whether both name their columns, and differ."""
    return bool(features.names and model.feature_names) and features.names != model.feature_names


def require_names(features: Features, expected: list[str] | None) -> None:
    """Refuse a table without names if the model has them."""
    if expected and not features.names:
        raise GradwoodError(
            "The data did not contain feature names, but the model expects "
            f"{_listed(expected)}. Name the columns, or pass validate_features=False "
            "if they are in that order."
        )


def wrong_width(model: ModelData, width: int) -> GradwoodError:
    """Return the error for a table with another number of columns than the model's."""
    if not model.n_features:
        return GradwoodError("The model has seen no data yet. Train it, or load one, first.")
    return GradwoodError(
        f"Feature shape mismatch, expected: {model.n_features}, got {width}. "
        "Number of columns must be the one that the model was trained on."
    )


def _mismatch(expected: list[str], given: list[str]) -> GradwoodError:
    lacking, extra = set(expected).difference(given), set(given).difference(expected)
    faults = []
    if lacking:
        faults.append(f"the data lacks {_listed([name for name in expected if name in lacking])}")
    if extra:
        faults.append(f"the model has no {_listed([name for name in given if name in extra])}")
    fault = ", and ".join(faults) or "the columns are in another order"
    return GradwoodError(
        f"feature_names mismatch: {fault}. Give the columns as in training: {_listed(expected)}."
    )


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return ", ".join(map(repr, names[:10])) + more
