"""XGBModel, the base of the scikit-learn estimators."""

import inspect
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, import_extra
from gradwood.runtime.files import StrPath
from gradwood.xgb._booster import Booster, ModelIn
from gradwood.xgb._estimator_functions import as_metric, as_objective, split_metrics
from gradwood.xgb._matrices import DMatrix, QuantileDMatrix
from gradwood.xgb._positional import tolerate_positional
from gradwood.xgb.callback import EvalsLog
from gradwood.xgb.training import train

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator
else:
    BaseEstimator = import_extra("sklearn.base", "sklearn", "An estimator").BaseEstimator

#: The model attribute in which a saved estimator describes itself, as JSON.
SAVED_AS = "scikit_learn"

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
_FOR_THE_NEXT_FIT = {
    "base_score",
    "booster",
    "num_class",
    "objective",
    "random_state",
}

#: What DMatrix takes for one set of rows: data, label, weight and so on.
Rows = dict[str, Any]


class XGBModel(BaseEstimator):
    """Boosting as a scikit-learn estimator.

    A parameter of None takes the booster's default, and `n_estimators` is then 100. Any other
    keyword goes to the booster. `objective` may be a function of (labels, margins), and
    `eval_metric` a function of (labels, predictions); both are given any `sample_weight`.
    """

    _kind: str | None = None
    _default_objective = "reg:squarederror"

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
        self.max_depth = max_depth
        self.max_leaves = max_leaves
        self.max_bin = max_bin
        self.grow_policy = grow_policy
        self.learning_rate = learning_rate
        self.n_estimators = n_estimators
        self.verbosity = verbosity
        self.objective = objective
        self.booster = booster
        self.tree_method = tree_method
        self.n_jobs = n_jobs
        self.gamma = gamma
        self.min_child_weight = min_child_weight
        self.max_delta_step = max_delta_step
        self.subsample = subsample
        self.sampling_method = sampling_method
        self.colsample_bytree = colsample_bytree
        self.colsample_bylevel = colsample_bylevel
        self.colsample_bynode = colsample_bynode
        self.reg_alpha = reg_alpha
        self.reg_lambda = reg_lambda
        self.scale_pos_weight = scale_pos_weight
        self.base_score = base_score
        self.random_state = random_state
        self.missing = missing
        self.num_parallel_tree = num_parallel_tree
        self.monotone_constraints = monotone_constraints
        self.interaction_constraints = interaction_constraints
        self.importance_type = importance_type
        self.device = device
        self.validate_parameters = validate_parameters
        self.enable_categorical = enable_categorical
        self.feature_types = feature_types
        self.feature_weights = feature_weights
        self.max_cat_to_onehot = max_cat_to_onehot
        self.max_cat_threshold = max_cat_threshold
        self.multi_strategy = multi_strategy
        self.eval_metric = eval_metric
        self.early_stopping_rounds = early_stopping_rounds
        self.callbacks = callbacks
        if kwargs:
            self.kwargs = kwargs

    @classmethod
    @cache
    def _get_param_names(cls) -> list[str]:
        """Include the parents' parameters, which subclasses pass on as **kwargs."""
        names = {
            parameter.name
            for parent in cls.__mro__
            if issubclass(parent, XGBModel)
            for parameter in inspect.signature(parent.__init__).parameters.values()
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        }
        return sorted(names - {"self"})

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments, extra keywords included."""
        return super().get_params(deep) | getattr(self, "kwargs", {})

    def set_params(self, **params: Any) -> Self:
        """Change parameters. A fitted booster is told too, so `n_jobs` applies to prediction."""
        for name, value in params.items():
            if name in self._get_param_names():
                setattr(self, name, value)
            else:
                self.kwargs = {**getattr(self, "kwargs", {}), name: value}
        if self.__sklearn_is_fitted__():
            withheld = _NOT_FOR_THE_BOOSTER | _FOR_THE_NEXT_FIT
            changed = {name: params[name] for name in params if name not in withheld}
            changed["eval_metric"] = split_metrics(params.get("eval_metric"))[0]
            self._Booster.set_param(changed)
        return self

    def get_xgb_params(self) -> dict[str, Any]:
        """Return the parameters that go to the booster."""
        everything = self.get_params(deep=False)
        params = {name: everything[name] for name in everything if name not in _NOT_FOR_THE_BOOSTER}
        if isinstance(self.random_state, np.random.RandomState):
            params["random_state"] = int(self.random_state.randint(2**31 - 1))
        elif isinstance(self.random_state, np.random.Generator):
            params["random_state"] = int(self.random_state.integers(2**31 - 1))
        return params

    def get_num_boosting_rounds(self) -> int:
        """Return how many rounds `fit` runs at most."""
        return 100 if self.n_estimators is None else self.n_estimators

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.no_validation = True
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.input_tags.categorical = tags.input_tags.string = bool(self.enable_categorical)
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_Booster")

    def _get_type(self) -> str | None:
        return self._kind

    def get_booster(self) -> Booster:
        """Return the fitted Booster."""
        if not self.__sklearn_is_fitted__():
            from sklearn.exceptions import NotFittedError

            raise NotFittedError("You need to call fit or load_model beforehand.")
        return self._Booster

    @tolerate_positional
    def fit(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        base_margin: Any = None,
        eval_set: Sequence[tuple[Any, Any]] | None = None,
        verbose: bool | int | None = True,
        xgb_model: "ModelIn | XGBModel | None" = None,
        sample_weight_eval_set: Sequence[Any] | None = None,
        base_margin_eval_set: Sequence[Any] | None = None,
        feature_weights: Any = None,
    ) -> Self:
        """Train from scratch, or on from `xgb_model`. Evaluation sets are `validation_0` and on."""
        rows = {"data": X, "label": y, "weight": sample_weight, "base_margin": base_margin}
        evaluations = evaluation_rows(
            eval_set,
            weight=("sample_weight_eval_set", sample_weight_eval_set),
            base_margin=("base_margin_eval_set", base_margin_eval_set),
        )
        return self._fit(rows, evaluations, verbose, xgb_model, feature_weights)

    def _fit(
        self,
        rows: Rows,
        evaluations: list[Rows],
        verbose: bool | int | None,
        xgb_model: "ModelIn | XGBModel | None",
        feature_weights: Any,
    ) -> Self:
        params = self.get_xgb_params()
        objective = as_objective(self.objective) if callable(self.objective) else None
        if objective is not None:
            params["objective"] = self._default_objective
        params["eval_metric"], metric = split_metrics(self.eval_metric)
        # An evaluation set made of the very same objects shares the training matrix and its cache.
        others = [each for each in evaluations if any(each[key] is not rows[key] for key in rows)]
        start, description = _starting_point(xgb_model)
        fitted = self._prepare(params, rows, others, start, description)

        dtrain = self._training_matrix(params, rows, self._feature_weights(feature_weights))
        matrices = {id(each): self._training_matrix(params, each, ref=dtrain) for each in others}
        history: EvalsLog = {}
        self._Booster = train(
            params,
            dtrain,
            self.get_num_boosting_rounds(),
            evals=[
                (matrices.get(id(each), dtrain), f"validation_{index}")
                for index, each in enumerate(evaluations)
            ],
            obj=objective,
            early_stopping_rounds=self.early_stopping_rounds,
            evals_result=history,
            verbose_eval=verbose,
            xgb_model=start,
            callbacks=self.callbacks,
            custom_metric=metric and as_metric(metric, per_group=self._kind == "ranker"),
        )
        self.__dict__.pop("evals_result_", None)
        self.__dict__.update(fitted, **({"evals_result_": history} if history else {}))
        return self

    def _prepare(
        self,
        params: dict[str, Any],
        rows: Rows,
        evaluations: list[Rows],
        start: Booster | None,
        description: Mapping[str, Any],
    ) -> dict[str, Any]:
        """Adjust the parameters and rows in place. Return attributes to set once fitted."""
        return {}

    def _feature_weights(self, given_to_fit: Any) -> Any:
        if given_to_fit is None:
            return self.feature_weights
        warnings.warn(
            "`feature_weights` in `fit` is deprecated: give it to the constructor or `set_params`.",
            stacklevel=5,
        )
        if self.feature_weights is not None:
            raise GradwoodError(
                "2 different `feature_weights` are provided. Keep the one in the constructor."
            )
        return given_to_fit

    def _training_matrix(
        self,
        params: Mapping[str, Any],
        rows: Rows,
        feature_weights: Any = None,
        ref: DMatrix | None = None,
    ) -> DMatrix:
        arguments = {**rows, **self._matrix_options(), "feature_weights": feature_weights}
        if self.booster == "gblinear" or self.tree_method in ("exact", "approx"):
            return DMatrix(**arguments)
        return QuantileDMatrix(**arguments, max_bin=params.get("max_bin"), ref=ref)

    def _matrix_options(self) -> dict[str, Any]:
        return {
            "missing": self.missing,
            "feature_types": self.feature_types,
            "enable_categorical": self.enable_categorical,
            "nthread": self.n_jobs,
        }

    def _rounds_to_use(self, iteration_range: tuple[int, int] | None) -> tuple[int, int]:
        booster = self.get_booster()
        if iteration_range is not None and iteration_range[1] != 0:
            return iteration_range
        best = booster.attr("best_iteration")
        if best is None or _is_linear(booster):
            return iteration_range or (0, 0)
        return iteration_range[0] if iteration_range else 0, int(best) + 1

    def _features(self, X: Any) -> Any:
        """Return the part of `X` that the booster sees."""
        return X

    @tolerate_positional
    def predict(
        self,
        X: Any,
        *,
        output_margin: bool = False,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: tuple[int, int] | None = None,
    ) -> Array:
        """Predict with the rounds up to the best one, unless `iteration_range` says otherwise."""
        return self.get_booster().inplace_predict(
            self._features(X),
            iteration_range=self._rounds_to_use(iteration_range),
            predict_type="margin" if output_margin else "value",
            missing=self.missing,
            validate_features=validate_features,
            base_margin=base_margin,
        )

    def apply(self, X: Any, iteration_range: tuple[int, int] | None = None) -> Array:
        """Return each row's leaf in each tree, up to the best round."""
        booster = self.get_booster()
        data = DMatrix(self._features(X), **self._matrix_options())
        rounds = self._rounds_to_use(iteration_range)
        named = data.feature_names is not None  # as in `predict`, an array goes by position
        return booster.predict(
            data, pred_leaf=True, iteration_range=rounds, validate_features=named
        )

    def evals_result(self) -> EvalsLog:
        """Return each evaluation set's scores, by metric and round."""
        if not hasattr(self, "evals_result_"):
            raise GradwoodError("No evaluation result: `eval_set` was not given to `fit`.")
        return self.evals_result_

    def _describe(self) -> dict[str, Any]:
        return {"_estimator_type": self._kind} if self._kind else {}

    def save_model(self, fname: StrPath) -> None:
        """Save the model in XGBoost's format. Training parameters are kept only by pickling."""
        booster = self.get_booster()
        booster.set_attr(**{SAVED_AS: json.dumps(self._describe())})
        try:
            booster.save_model(fname)
        finally:
            booster.set_attr(**{SAVED_AS: None})

    def load_model(self, fname: ModelIn) -> None:
        """Load a model saved by an estimator or a Booster, of gradwood or of XGBoost."""
        booster = Booster({"n_jobs": self.n_jobs}, model_file=fname)
        description = _take_description(booster)
        kind = description.get("_estimator_type", self._kind)
        if kind != self._kind:
            raise TypeError(
                f"Loading an estimator with different type. Expecting: {self._kind}, got: {kind}"
            )
        self._adopt(booster, description)

    def _adopt(self, booster: Booster, description: Mapping[str, Any]) -> None:
        model = booster.learner.model
        self.objective, self.booster = model.objective, model.booster
        self.feature_types = booster.feature_types
        self.enable_categorical = self.enable_categorical or "c" in model.feature_types
        self._Booster = booster
        self.__dict__.pop("evals_result_", None)

    @property
    def n_features_in_(self) -> int:
        """The number of features seen in `fit`."""
        return self.get_booster().num_features()

    @property
    def feature_names_in_(self) -> Array:
        """The names of the features seen in `fit`."""
        names = self.get_booster().feature_names
        if names is None:
            raise AttributeError("`feature_names_in_` exists only if `X` had feature names.")
        return np.array(names)

    @property
    def best_score(self) -> float:
        """The watched score at `best_iteration`."""
        return self.get_booster().best_score

    @property
    def best_iteration(self) -> int:
        """The round, from 0, that early stopping found best."""
        return self.get_booster().best_iteration

    @property
    def feature_importances_(self) -> Array:
        """Each feature's share of `importance_type`: by default gain, or gblinear's weight."""
        booster = self.get_booster()
        linear = _is_linear(booster)
        kind = self.importance_type or ("weight" if linear else "gain")
        scores = booster.get_score(importance_type=kind)
        names = booster.feature_names or [f"f{index}" for index in range(self.n_features_in_)]
        values = np.array([scores.get(name, 0.0) for name in names], np.float32)
        return values / (values.sum() or np.float32(1))

    @property
    def coef_(self) -> Array:
        """gblinear's weights: (features,), or (outputs, features)."""
        weights = self.get_booster().learner.model.linear_weights
        if weights is None:
            raise AttributeError(f"Coefficients are not defined for Booster type {self.booster}.")
        return (
            weights[:-1, 0].astype(float) if weights.shape[1] == 1 else weights[:-1].T.astype(float)
        )

    @property
    def intercept_(self) -> Array:
        """The base score of trees, or gblinear's bias, for each output."""
        model = self.get_booster().learner.model
        linear = model.linear_weights
        return np.array(model.base_score if linear is None else linear[-1], np.float32)


def evaluation_rows(
    eval_set: Sequence[tuple[Any, Any]] | None, **columns: tuple[str, Sequence[Any] | None]
) -> list[Rows]:
    """Gather each evaluation set's arguments. A column is (its name in `fit`, a list or None)."""
    if eval_set is not None and any(
        not isinstance(pair, tuple | list) or len(pair) != 2 for pair in eval_set
    ):
        raise GradwoodError("`eval_set` must be a list of pairs, such as [(X_valid, y_valid)].")
    sets = [{"data": X, "label": y} for X, y in eval_set or ()]
    for key, (argument, values) in columns.items():
        if values is not None and len(values) != len(sets):
            raise GradwoodError(
                f"{argument}'s length does not equal `eval_set`'s length, expecting {len(sets)}, "
                f"got {len(values)}."
            )
        for index, rows in enumerate(sets):
            rows[key] = None if values is None else values[index]
    return sets


def _is_linear(booster: Booster) -> bool:
    return booster.learner.parameters["booster"] == "gblinear"


def _starting_point(model: "ModelIn | XGBModel | None") -> tuple[Booster | None, dict[str, Any]]:
    if isinstance(model, XGBModel):
        return model.get_booster(), model._describe()
    if model is None or isinstance(model, Booster):
        return model, {}
    booster = Booster(model_file=model)
    return booster, _take_description(booster)


def _take_description(booster: Booster) -> dict[str, Any]:
    """Remove and return what an estimator said of itself when it saved this model."""
    try:
        description = dict(json.loads(booster.attr(SAVED_AS) or "{}"))
    except (TypeError, ValueError, RecursionError) as error:
        raise GradwoodError(f"The model's {SAVED_AS!r} attribute is damaged: {error}.") from None
    booster.set_attr(**{SAVED_AS: None})
    return description
