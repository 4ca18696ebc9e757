"""Explanations of a model's predictions."""

from typing import Any

from gradwood.boost.data import dmatrix
from gradwood.boost.data.match_columns import require_names
from gradwood.boost.learner_core import contributions_against
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.xgb._core.booster import booster_of, rounds_to_use
from gradwood.xgb._core.matrices import DMatrix


def shap_values(
    model: Any,
    X: Any,
    *,
    X_background: Any = None,
    output_margin: bool = False,
    iteration_range: tuple[int, int] | None = None,
    missing: float | None = None,
    validate_features: bool = True,
) -> tuple[Array, Array]:
    """Return exact SHAP values, (rows, [outputs,] features), and the bias, (rows, [outputs]).

    They add up to the margin whatever `output_margin` says, as in XGBoost. `model` is a Booster
    or a fitted estimator; an estimator's values stop at its best round, as its predictions do.
    With `X_background`, a feature that is left out takes those rows' values, rather than follow
    the trees' covers. The time is then in proportion to their number; 100 is usually enough.
    """
    booster = booster_of(model)
    estimator = model if hasattr(model, "get_booster") else None
    rounds = iteration_range or (0, 0)
    if estimator is not None:
        rounds = rounds_to_use(booster, iteration_range)
    if isinstance(X, dmatrix.DMatrix) and missing is not None:
        raise GradwoodError("`missing` must not be specified with a DMatrix, which has one.")
    data = _matrix(X, estimator, missing)
    if X_background is None:
        both = booster.predict(
            data, pred_contribs=True, iteration_range=rounds, validate_features=validate_features
        )
    else:
        background = _matrix(X_background, estimator, missing)
        for each in (data, background) if validate_features else ():
            require_names(dmatrix.dataset_of(each).features, booster.feature_names)
        both = contributions_against(booster.learner, data, background, rounds, validate_features)
    return both[..., :-1], both[..., -1]


def _matrix(X: Any, estimator: Any, missing: float | None) -> dmatrix.DMatrix:
    if isinstance(X, dmatrix.DMatrix):
        return X
    if estimator is None:
        return DMatrix(X, missing=missing)
    X = estimator._features(X) if hasattr(estimator, "_features") else X  # XGBoost's lack it
    missing = estimator.missing if missing is None else missing
    return DMatrix(X, missing=missing, feature_types=estimator.feature_types)
