"""XGBModel, the base of the scikit-learn estimators: fitting, and what a fit can answer."""

import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gradwood.boost.formats.xgboost import json_text
from gradwood.boost.formats.xgboost.fields import Fields
from gradwood.boost.learner import model_of
from gradwood.boost.model.linear import LinearModel
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath
from gradwood.xgb._core.booster import Booster, ModelIn, booster_of, is_linear, rounds_to_use
from gradwood.xgb._core.matrices import BorrowedQuantileMatrix, DMatrix
from gradwood.xgb._core.positional import arguments_of, tolerate_positional
from gradwood.xgb._sklearn.fit_arguments import (
    MatrixArguments,
    as_metric,
    as_objective,
    matrix_arguments,
    split_metrics,
)
from gradwood.xgb._sklearn.parameters import EstimatorParameters, for_a_fitted_booster
from gradwood.xgb.callback import EvalsLog
from gradwood.xgb.training import train


class SavedEstimator(NamedTuple):
    """A trained model, and what its estimator saved in the attribute `scikit_learn`, if any."""

    booster: Booster
    description: dict[str, Any]


class XGBModel(EstimatorParameters):
    """Boosting as a scikit-learn estimator.

    A parameter of None takes the booster's default, and `n_estimators` is then 100. Any other
    keyword goes to the booster. `objective` may be a function of (labels, margins), and
    `eval_metric` a function of (labels, predictions); both are given any `sample_weight`.
    """

    __module__ = "gradwood.xgb.sklearn"  # the name that pickles keep
    _kind: str | None = None
    enable_categorical: bool
    _default_objective = "reg:squarederror"

    def set_params(self, **params: Any) -> Self:
        """Change parameters. A fitted booster is told too, so `n_jobs` applies to prediction."""
        super().set_params(**params)
        if self.__sklearn_is_fitted__():
            self._Booster.set_param(for_a_fitted_booster(params))
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.no_validation = True
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.input_tags.categorical = tags.input_tags.string = bool(self.enable_categorical)
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_Booster")

    def _get_type(self) -> str | None:
        """Private in XGBoost too, but code written for it calls this."""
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
        return self._fit(arguments_of(locals()))

    def _fit(self, arguments: Mapping[str, Any]) -> Self:
        (rows, *evaluations), xgb_model = matrix_arguments(arguments), arguments["xgb_model"]
        params = self.get_xgb_params()
        objective = as_objective(self.objective) if callable(self.objective) else None
        if objective is not None:
            params["objective"] = self._default_objective
        params["eval_metric"], metric = split_metrics(self.eval_metric)
        # An evaluation set made of the very same objects shares the training matrix and its cache.
        others = [each for each in evaluations if any(each[key] is not rows[key] for key in rows)]
        start = None if xgb_model is None else _starting_point(xgb_model)
        fitted = self._prepare(params, [rows, *others], start)

        rows["feature_weights"] = self._feature_weights(arguments["feature_weights"])
        dtrain = self._training_matrix(params, rows)
        matrices = {id(each): self._training_matrix(params, each, ref=dtrain) for each in others}
        evals = [matrices.get(id(each), dtrain) for each in evaluations]
        history: EvalsLog = {}
        self._Booster = train(
            params,
            dtrain,
            self.get_num_boosting_rounds(),
            evals=[(data, f"validation_{index}") for index, data in enumerate(evals)],
            obj=objective,
            early_stopping_rounds=self.early_stopping_rounds,
            evals_result=history,
            verbose_eval=arguments["verbose"],
            xgb_model=start.booster if start else None,
            callbacks=self.callbacks,
            custom_metric=metric and as_metric(metric, per_group=self._kind == "ranker"),
        )
        self.__dict__.pop("evals_result_", None)
        self.__dict__.update(fitted, **({"evals_result_": history} if history else {}))
        return self

    def _prepare(
        self, params: dict[str, Any], sets: list[MatrixArguments], start: SavedEstimator | None
    ) -> dict[str, Any]:
        """Adjust the parameters and sets, training first. Return attributes to set once fitted."""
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
                "2 different `feature_weights` are provided. Use the one in the constructor."
            )
        return given_to_fit

    def _training_matrix(
        self, params: Mapping[str, Any], rows: MatrixArguments, ref: DMatrix | None = None
    ) -> DMatrix:
        arguments = rows | self._matrix_options()
        if self.booster == "gblinear" or self.tree_method in ("exact", "approx"):
            return DMatrix(**arguments)
        return BorrowedQuantileMatrix(**arguments, max_bin=params.get("max_bin"), ref=ref)

    def _matrix_options(self) -> dict[str, Any]:
        return {
            "missing": self.missing,
            "feature_types": self.feature_types,
            "enable_categorical": self.enable_categorical,
            "nthread": self.n_jobs,
        }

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
        """Predict values or labels, up to the best round unless `iteration_range` is given."""
        return self._predict(X, output_margin, validate_features, base_margin, iteration_range)

    def _predict(self, X: Any, margin: bool, validate: bool, start: Any, rounds: Any) -> Array:
        booster = self.get_booster()
        return booster.inplace_predict(
            self._features(X),
            iteration_range=rounds_to_use(booster, rounds),
            predict_type="margin" if margin else "value",
            missing=self.missing,
            validate_features=validate,
            base_margin=start,
        )

    def apply(self, X: Any, iteration_range: tuple[int, int] | None = None) -> Array:
        """Return each row's leaf in each tree, up to the best round."""
        booster = self.get_booster()
        data = DMatrix(self._features(X), **self._matrix_options())
        rounds = rounds_to_use(booster, iteration_range)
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
        booster = self.get_booster().copy()
        booster.set_attr(scikit_learn=json.dumps(self._describe()))
        booster.save_model(fname)

    def load_model(self, fname: ModelIn) -> None:
        """Load a model saved by an estimator or a Booster, of gradwood or of XGBoost."""
        loaded = _load(fname, {"n_jobs": self.n_jobs})
        kind = loaded.description.get("_estimator_type", self._kind)
        if kind != self._kind:
            raise TypeError(
                f"Loading an estimator with different type. Expecting: {self._kind}, got: {kind}"
            )
        self._adopt(loaded)

    def _adopt(self, loaded: SavedEstimator) -> None:
        booster, model = loaded.booster, model_of(loaded.booster.learner)
        self.objective, self.booster = model.objective, model.body.booster
        self.feature_types = booster.feature_types
        self.enable_categorical = self.enable_categorical or "c" in model.features.types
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
        kind = self.importance_type or ("weight" if is_linear(booster) else "gain")
        scores = booster.learner.calc_feature_score(kind)
        values = np.array([scores.get(i, 0.0) for i in range(self.n_features_in_)], np.float32)
        return values / (values.sum() or np.float32(1))

    @property
    def coef_(self) -> Array:
        """gblinear's weights: (features,), or (outputs, features)."""
        body = model_of(self.get_booster().learner).body
        if not isinstance(body, LinearModel):
            raise AttributeError(f"Coefficients are not defined for Booster type {self.booster}.")
        slopes = body.weights[:-1].T.astype(float)
        return slopes[0] if len(slopes) == 1 else slopes

    @property
    def intercept_(self) -> Array:
        """The base score of trees, or gblinear's bias, for each output."""
        model = model_of(self.get_booster().learner)
        body = model.body
        return (body.weights[-1] if isinstance(body, LinearModel) else model.base_score).copy()


def _starting_point(model: ModelIn | XGBModel) -> SavedEstimator:
    if isinstance(model, XGBModel):
        return SavedEstimator(model.get_booster(), model._describe())
    if hasattr(model, "get_booster") or hasattr(model, "save_raw"):
        return SavedEstimator(booster_of(model), {})
    return _load(model)


def _load(source: ModelIn, params: dict[str, Any] | None = None) -> SavedEstimator:
    booster = Booster(params, model_file=source)
    text = booster.attr("scikit_learn") or "{}"
    try:
        description = Fields(json_text.loads(text.encode()), "it").entries
    except GradwoodError as error:
        raise GradwoodError(f"The model's 'scikit_learn' attribute is damaged: {error}.") from None
    booster.set_attr(scikit_learn=None)
    return SavedEstimator(booster, description)
