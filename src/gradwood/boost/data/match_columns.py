"""Matching a table's columns to the model's, and taking a new model's from its first table."""

from typing import Any

import numpy as np

from gradwood.boost.data.categories import recode
from gradwood.boost.data.convert import Features, widened
from gradwood.boost.model.model import FeatureInfo
from gradwood.runtime.errors import GradwoodError


def adopted_features(old: FeatureInfo, table: Features) -> FeatureInfo:
    """Return a table's columns for an untrained model, which keeps names and types that fit."""
    count = table.x.shape[1]
    names, types = (kept if len(kept) == count else [] for kept in (old.names, old.types))
    categories = [_stored(column) for column in table.categories or ()]
    return FeatureInfo(count, list(table.names or names), list(table.types or types), categories)


def _stored(column: tuple[Any, ...] | None) -> Any:
    if column is None:
        return None
    return np.array(column) if column and isinstance(column[0], int) else list(column)


def align(
    features: Features, model: FeatureInfo, check_names: bool = True, narrow: bool = True
) -> Features:
    """Return a table with the model's columns and codes. If `narrow`, the last may be absent."""
    (x, names, types, given), known = features, model.column_categories
    if check_names and names_differ(features, model):
        raise _mismatch(model.names, names or [])
    if x.shape[1] > model.count or (x.shape[1] < model.count and not narrow):
        raise wrong_width(model, x.shape[1])
    if known is None and given and model.types and "c" not in model.types:
        known = (None,) * model.count  # trained on numbers, which codes must not pass for
    # Without names for its categories, a table that calls a column categorical holds codes.
    if known is not None and (given is not None or (types is not None and "c" not in types)):
        x = recode(x, given, known, names)
    if x.shape[1] < model.count:
        # Prediction reads absent columns as missing, and only a sparse table may train so.
        return Features(widened(x, model.count), None, model.types or None)
    return Features(x, names, types or model.types or None)


def names_differ(features: Features, model: FeatureInfo) -> bool:
    """Return whether both name their columns, and differ."""
    return bool(features.names and model.names) and features.names != model.names


def require_names(features: Features, expected: list[str] | None) -> None:
    """Refuse a table without names if the model has them."""
    if expected and not features.names:
        raise GradwoodError(
            "The data did not contain feature names, but the model expects "
            f"{_listed(expected)}. Name the columns, or pass validate_features=False "
            "if they are in that order."
        )


def wrong_width(model: FeatureInfo, width: int) -> GradwoodError:
    """Return the error for a table with another number of columns than the model's."""
    if not model.count:
        return GradwoodError("The model has seen no data yet. Train it, or load one, first.")
    return GradwoodError(
        f"Feature shape mismatch, expected: {model.count}, got {width}. "
        "Number of columns must be the one that the model was trained on."
    )


def _mismatch(expected: list[str], given: list[str]) -> GradwoodError:
    absent, extra = set(expected).difference(given), set(given).difference(expected)
    problems = []
    if absent:
        problems.append(f"the data lacks {_listed([name for name in expected if name in absent])}")
    if extra:
        problems.append(f"the model has no {_listed([name for name in given if name in extra])}")
    problem = ", and ".join(problems) or "the columns are in another order"
    return GradwoodError(
        f"feature_names mismatch: {problem}. Give the columns as in training: {_listed(expected)}."
    )


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return ", ".join(map(repr, names[:10])) + more
