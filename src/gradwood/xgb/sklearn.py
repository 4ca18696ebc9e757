"""The scikit-learn estimators."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from gradwood.boost.data.dmatrix import dataset_of
from gradwood.boost.learner_core import metrics_of, model_of
from gradwood.metrics import get_metric
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.cuda import host_array, to_device_of
from gradwood.xgb._core.booster import ModelIn
from gradwood.xgb._core.matrices import DMatrix
from gradwood.xgb._core.positional import arguments_of, tolerate_positional
from gradwood.xgb._sklearn import classes as _classes
from gradwood.xgb._sklearn.estimator import SavedEstimator, XGBModel
from gradwood.xgb._sklearn.fit_arguments import MatrixArguments, as_metric, split_metrics

# isort: split
# After `estimator`, which names the extra to install if scikit-learn is missing.
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score

__all__ = [
    "XGBClassifier",
    "XGBModel",
    "XGBRFClassifier",
    "XGBRFRegressor",
    "XGBRanker",
    "XGBRegressor",
]


class XGBRegressor(RegressorMixin, XGBModel):
    """Boosted regression, with one target or several. `XGBModel` has the parameters."""

    _kind = "regressor"

    @tolerate_positional
    def __init__(
        self, *, objective: str | Callable[..., Any] | None = "reg:squarederror", **kwargs: Any
    ) -> None:
        super().__init__(objective=objective, **kwargs)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination, R squared."""
        y, predicted, weights = map(host_array, (y, self.predict(X), sample_weight))
        return float(r2_score(y, predicted, sample_weight=weights))


class XGBClassifier(ClassifierMixin, XGBModel):
    """Boosted classification. Labels may be of any type; a 0/1 matrix means several per row.

    With more than two classes, `objective` becomes multi:softprob unless it is multi:softmax.
    """

    _kind = "classifier"
    _default_objective = "binary:logistic"
    classes_: Array
    n_classes_: int
    _chosen: str

    @tolerate_positional
    def __init__(
        self, *, objective: str | Callable[..., Any] | None = "binary:logistic", **kwargs: Any
    ) -> None:
        super().__init__(objective=objective, **kwargs)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _prepare(
        self, params: dict[str, Any], sets: list[MatrixArguments], start: SavedEstimator | None
    ) -> dict[str, Any]:
        for each in sets:
            each["label"] = _classes.as_labels(each["label"])
        if self._objective_was_chosen or params["objective"] is None:
            params["objective"] = self._default_objective
        classes = np.arange(2)
        if sets[0]["label"].ndim == 1:
            classes = _classes_to_learn(sets[0]["label"], start)
            for index, each in enumerate(sets):
                where = "an evaluation set" if index else "y"
                each["label"] = _classes.encode(each["label"], classes, where)
        fitted: dict[str, Any] = {"classes_": classes, "n_classes_": len(classes)}
        if len(classes) > 2 and not params["objective"].startswith("multi:"):
            params["objective"] = "multi:softprob"
        if params["objective"].startswith("multi:"):
            params["num_class"] = max(len(classes), 2)
        if not callable(self.objective) and params["objective"] != self.objective:
            fitted |= {"objective": params["objective"], "_chosen": params["objective"]}
        return fitted

    @property
    def _objective_was_chosen(self) -> bool:
        """Whether `objective` is an earlier fit's choice, rather than the user's."""
        return "_chosen" in vars(self) and self._chosen == self.objective

    def set_params(self, **params: Any) -> Self:
        if "objective" in params:
            self.__dict__.pop("_chosen", None)
        return super().set_params(**params)

    def _describe(self) -> dict[str, Any]:
        if _classes.are_codes(self.classes_):
            return super()._describe()
        return super()._describe() | {"classes": _classes.to_json(self.classes_)}

    def _adopt(self, loaded: SavedEstimator) -> None:
        self.classes_ = _classes_of(loaded)
        self.n_classes_ = len(self.classes_)
        super()._adopt(loaded)
        if self.objective == "multi:softprob":
            self._chosen = "multi:softprob"

    def _predict(self, X: Any, margin: bool, *options: Any) -> Array:
        if margin:
            return super()._predict(X, True, *options)
        probabilities, raw = self._probabilities(X, *options)
        if probabilities.ndim == 1:
            labels = self.classes_.take(probabilities > 0.5, mode="clip")
        elif self._Booster.learner.parameters["num_class"]:
            labels = self.classes_.take(probabilities.argmax(axis=1), mode="clip")
        else:
            labels = (probabilities > 0.5).astype(float)
        return to_device_of(labels, raw)

    def predict_proba(
        self,
        X: Any,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: tuple[int, int] | None = None,
    ) -> Array:
        """Return a column for each of `classes_`, or for each of a row's several labels."""
        probabilities, raw = self._probabilities(X, validate_features, base_margin, iteration_range)
        if len(self.classes_) == 1:
            probabilities = np.ones((len(probabilities), 1), np.float32)
        elif probabilities.ndim == 1:
            probabilities = np.stack([1 - probabilities, probabilities], axis=1)
        return to_device_of(probabilities, raw)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of rows whose label is predicted."""
        y, predicted, weights = map(host_array, (y, self.predict(X), sample_weight))
        return float(accuracy_score(y, predicted, sample_weight=weights))

    def _probabilities(self, X: Any, *options: Any) -> tuple[Array, Any]:
        """Return probabilities on the host, and the booster's output, which may be on a GPU."""
        objective = self.get_booster().learner.parameters["objective"]
        raw = super()._predict(X, objective == "multi:softmax", *options)
        values = host_array(raw)
        if objective not in ("multi:softmax", "binary:logitraw"):
            return values, raw
        from scipy.special import expit, softmax  # scikit-learn brings SciPy

        return softmax(values, axis=1) if objective == "multi:softmax" else expit(values), raw


def _classes_of(saved: SavedEstimator) -> Array:
    count = max(model_of(saved.booster.learner).n_classes, 2)
    if "classes" in saved.description:
        return _classes.from_json(saved.description["classes"], count)
    return np.arange(count)


def _classes_to_learn(labels: Array, start: SavedEstimator | None) -> Array:
    """Keep the classes of a model that is trained on, even if these rows lack some."""
    present = _classes.find_classes(labels)
    if start is None:
        return present
    known = _classes_of(start)
    # A bare Booster knows how many classes there are, but not their names.
    return present if "classes" not in start.description and len(present) == len(known) else known


class XGBRanker(XGBModel):
    """Learning to rank. Queries come from `group`, `qid`, or a frame's column named qid."""

    _kind = "ranker"

    @tolerate_positional
    def __init__(self, *, objective: str = "rank:ndcg", **kwargs: Any) -> None:
        if callable(objective):
            raise GradwoodError("A custom objective function is not supported by XGBRanker.")
        if not str(objective).startswith("rank:"):
            raise GradwoodError(f"XGBRanker takes a rank: objective, not {objective!r}.")
        super().__init__(objective=objective, **kwargs)

    @tolerate_positional
    def fit(
        self,
        X: Any,
        y: Any,
        *,
        group: Any = None,
        qid: Any = None,
        sample_weight: Any = None,
        base_margin: Any = None,
        eval_set: Sequence[tuple[Any, Any]] | None = None,
        eval_group: Sequence[Any] | None = None,
        eval_qid: Sequence[Any] | None = None,
        verbose: bool | int | None = True,
        xgb_model: ModelIn | XGBModel | None = None,
        sample_weight_eval_set: Sequence[Any] | None = None,
        base_margin_eval_set: Sequence[Any] | None = None,
        feature_weights: Any = None,
    ) -> Self:
        """Train on rows sorted by query. `group` holds their sizes; weights are per query."""
        return self._fit(arguments_of(locals()))

    def _prepare(
        self, params: dict[str, Any], sets: list[MatrixArguments], start: SavedEstimator | None
    ) -> dict[str, Any]:
        for each in sets:
            each["data"], column = _split_qid(each["data"])
            if column is not None:
                if each["qid"] is not None:
                    raise GradwoodError("Found both the column `qid` and the argument: keep one.")
                each["qid"] = column
            if each["group"] is None and each["qid"] is None:
                raise GradwoodError(
                    "Either `group` or `qid` is required for ranking, and `eval_group` or "
                    "`eval_qid` for its evaluation sets."
                )
        return {}

    def _features(self, X: Any) -> Any:
        return _split_qid(X)[0]

    def score(self, X: Any, y: Any) -> float:
        """Return the last evaluation metric at the best round. `X` needs a column named qid."""
        features, qid = _split_qid(X)
        if qid is None:
            raise GradwoodError("XGBRanker.score needs a frame with a column named `qid`.")
        data = DMatrix(features, y, qid=qid, **self._matrix_options())
        predictions, learner = self.predict(X), self.get_booster().learner
        names, function = split_metrics(self.eval_metric)
        if function is not None:
            return as_metric(function, per_group=True)(predictions, data)[1]
        metric = get_metric(names[-1], learner.parameters) if names else metrics_of(learner)[-1]
        return metric(predictions[:, None], dataset_of(data).labels, learner.context.threads)


def _split_qid(X: Any) -> tuple[Any, Array | None]:
    """Return a frame without its column named qid, and that column."""
    if "qid" not in getattr(X, "column_names", getattr(X, "columns", ())):
        return X, None
    import narwhals

    frame = narwhals.from_native(X, eager_only=True)
    return frame.drop("qid").to_native(), frame["qid"].to_numpy()


class _RandomForest(XGBModel):
    """One round of `n_estimators` trees side by side."""

    @tolerate_positional
    def __init__(
        self,
        *,
        learning_rate: float = 1.0,
        subsample: float = 0.8,
        colsample_bynode: float = 0.8,
        reg_lambda: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        warnings.warn(
            f"`{type(self).__name__}` is deprecated in XGBoost. The boosting estimators give the "
            "same forest with n_estimators=1 and num_parallel_tree.",
            FutureWarning,
            stacklevel=3,
        )
        super().__init__(**arguments_of(locals(), "kwargs"), **kwargs)
        self._refuse_callbacks()

    def _refuse_callbacks(self) -> None:
        if self.early_stopping_rounds is not None or self.callbacks is not None:
            raise NotImplementedError(
                "A random forest is one round: it takes no `early_stopping_rounds` or `callbacks`."
            )

    def get_xgb_params(self) -> dict[str, Any]:
        return super().get_xgb_params() | {"num_parallel_tree": super().get_num_boosting_rounds()}

    def get_num_boosting_rounds(self) -> int:
        return 1

    def _fit(self, arguments: Mapping[str, Any]) -> Self:
        self._refuse_callbacks()
        return super()._fit(arguments)


class XGBRFRegressor(_RandomForest, XGBRegressor):
    """A random forest for regression."""


class XGBRFClassifier(_RandomForest, XGBClassifier):
    """A random forest for classification."""
