"""Explanations of a model's predictions."""

from typing import Any

from gradwood.boost.data import dmatrix
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.xgb._core.booster import booster_of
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
    """
    if X_background is not None:
        raise NotImplementedError(
            "`X_background` is not yet supported: the values use the trees' cover."
        )
    booster, rounds = booster_of(model), iteration_range or (0, 0)
    estimator = None if model is booster else model
    if isinstance(X, dmatrix.DMatrix):
        if missing is not None:
            raise GradwoodError("`missing` must not be specified with a DMatrix, which has one.")
    elif estimator is None:
        X = DMatrix(X, missing=missing)
    else:
        missing = estimator.missing if missing is None else missing
        X = DMatrix(estimator._features(X), missing=missing, feature_types=estimator.feature_types)
    rounds = rounds if estimator is None else estimator._rounds_to_use(rounds)
    both = booster.predict(
        X, pred_contribs=True, iteration_range=rounds, validate_features=validate_features
    )
    return both[..., :-1], both[..., -1]
