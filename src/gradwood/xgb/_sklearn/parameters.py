"""The estimators' parameters, and which of them go to the booster."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gradwood.runtime.errors import import_extra
from gradwood.xgb._core.positional import arguments_of
from gradwood.xgb._sklearn.fit_arguments import split_metrics

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator
else:
    BaseEstimator = import_extra("sklearn.base", "sklearn", "An estimator").BaseEstimator

_NOT_FOR_THE_BOOSTER = {
    "callbacks",
    "early_stopping_rounds",
    "enable_categorical",
    "feature_types",
    "feature_weights",
    "importance_type",
    "missing",
    "n_estimators",
}
_FOR_THE_NEXT_FIT = {"base_score", "booster", "num_class", "objective", "random_state"}


class EstimatorParameters(BaseEstimator):
    """What `XGBModel` is before it is fitted."""

    def __init__(
        self,
        *,
        max_depth: int | None = None,
        max_leaves: int | None = None,
        max_bin: int | None = None,
        grow_policy: str | None = None,
        learning_rate: float | None = None,
        n_estimators: int | None = None,
        verbosity: int | None = None,
        objective: str | Callable[..., Any] | None = None,
        booster: str | None = None,
        tree_method: str | None = None,
        n_jobs: int | None = None,
        gamma: float | None = None,
        min_child_weight: float | None = None,
        max_delta_step: float | None = None,
        subsample: float | None = None,
        sampling_method: str | None = None,
        colsample_bytree: float | None = None,
        colsample_bylevel: float | None = None,
        colsample_bynode: float | None = None,
        reg_alpha: float | None = None,
        reg_lambda: float | None = None,
        scale_pos_weight: float | None = None,
        base_score: Any = None,
        random_state: int | np.random.RandomState | np.random.Generator | None = None,
        missing: float = np.nan,
        num_parallel_tree: int | None = None,
        monotone_constraints: Any = None,
        interaction_constraints: Any = None,
        importance_type: str | None = None,
        device: str | None = None,
        validate_parameters: bool | None = None,
        enable_categorical: bool = True,
        feature_types: Sequence[str] | None = None,
        feature_weights: Any = None,
        max_cat_to_onehot: int | None = None,
        max_cat_threshold: int | None = None,
        multi_strategy: str | None = None,
        eval_metric: Any = None,
        early_stopping_rounds: int | None = None,
        callbacks: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        for name, value in arguments_of(locals(), "kwargs").items():
            setattr(self, name, value)
        if kwargs:
            self.kwargs = kwargs

    @classmethod
    @cache
    def _get_param_names(cls) -> list[str]:
        """Include the parents' parameters, which subclasses pass on as **kwargs."""
        names = {
            parameter.name
            for parent in cls.__mro__
            if issubclass(parent, EstimatorParameters)
            for parameter in inspect.signature(parent.__init__).parameters.values()
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        }
        return sorted(names - {"self"})

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments, extra keywords included."""
        return super().get_params(deep) | getattr(self, "kwargs", {})

    def set_params(self, **params: Any) -> Self:
        """Change parameters. One that the constructor does not name is kept for the booster."""
        for name, value in params.items():
            if name in self._get_param_names():
                setattr(self, name, value)
            else:
                self.kwargs = {**getattr(self, "kwargs", {}), name: value}
        return self

    def get_xgb_params(self) -> dict[str, Any]:
        """Return the parameters that go to the booster."""
        given = self.get_params(deep=False)
        params = {name: given[name] for name in given if name not in _NOT_FOR_THE_BOOSTER}
        if isinstance(self.random_state, np.random.RandomState):
            params["random_state"] = int(self.random_state.randint(2**31 - 1))
        elif isinstance(self.random_state, np.random.Generator):
            params["random_state"] = int(self.random_state.integers(2**31 - 1))
        return params

    def get_num_boosting_rounds(self) -> int:
        """Return how many rounds `fit` runs at most."""
        return 100 if self.n_estimators is None else self.n_estimators


def for_a_fitted_booster(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the changed parameters that apply without fitting again."""
    withheld = _NOT_FOR_THE_BOOSTER | _FOR_THE_NEXT_FIT
    changed = {name: params[name] for name in params if name not in withheld}
    return changed | {"eval_metric": split_metrics(params.get("eval_metric"))[0]}
