"""`fit` as scikit-learn's estimators."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gradwood.auto.fit import fit
from gradwood.auto.model.model import Model, with_classes
from gradwood.auto.options.settings import implied_task
from gradwood.auto.prepare.target import choose_positive
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, import_extra
from gradwood.tables.readers.frames import arrow_table

if not TYPE_CHECKING:
    import_extra("sklearn", "sklearn", "An estimator")

import narwhals
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

_Columns = str | int | Iterable[str | int]
_MAX_FRACTIONAL_CLASSES = 20
_INFINITE = {np.inf, -np.inf}


@dataclass(kw_only=True, eq=False, repr=False)
class _Estimator(BaseEstimator):
    """scikit-learn reads the parameters from the signature of the generated `__init__`."""

    model: str = "trees"
    effort: str = "normal"
    refit: bool = True
    time_limit: float | None = None
    metric: str | None = None
    set: Mapping[str, Any] | None = None
    drop: _Columns = ()
    categorical: _Columns = ()
    text: _Columns = ()
    series: _Columns = ()
    threads: int | None = None
    random_state: Any = 0
    model_: Model = field(init=False)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.non_deterministic = self.time_limit is not None
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, split_by: Any = None, time: Any = None
    ) -> Self:
        """Train on an array or a raw data frame.

        `sample_weight`, `split_by` and `time` are each a column's name, or a value for each row.
        Only a time that is a column of X is also a feature.
        """
        table = self._table(X, reset=True)
        self._columns = list(table)
        if y is None:
            raise GradwoodError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        name = getattr(y, "name", None)
        # Left to scikit-learn, pandas's nullable integers and booleans would become floats.
        labels, keywords = self._encode_target(column_or_1d(np.asarray(y), warn=True))
        target = _add_column(table, (isinstance(name, str) and name.strip()) or "target", labels)
        keywords = self.get_params(deep=False) | keywords
        for option in "drop", "categorical", "text", "series":
            keywords[option] = self._named(keywords[option])
        if sample_weight is not None and not isinstance(sample_weight, str):
            sample_weight = _checked_weights(sample_weight)
        for role, given in {"weight": sample_weight, "split_by": split_by, "time": time}.items():
            is_name = given is None or isinstance(given, str)
            keywords[role] = given if is_name else _add_column(table, role, given)
        if not (time is None or isinstance(time, str)):  # `predict` is given only X
            keywords["drop"].append(keywords["time"])
        seed = keywords.pop("random_state")
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31 - 1)
        self.model_ = self._with_class_names(fit(table, target, seed=int(seed), **keywords))
        return self

    @property
    def feature_importances_(self) -> Array:
        """Each column's share of the splits' gain."""
        check_is_fitted(self)
        shares = self.model_.inspect()["importance"]
        return np.array([shares.get(name, 0.0) for name in self._columns])

    def _encode_target(self, y: Array) -> tuple[Array, dict[str, Any]]:
        """Return the labels as numbers, and the keywords of `fit` that describe them."""
        raise NotImplementedError

    def _with_class_names(self, model: Model) -> Model:
        return model

    def _named(self, columns: _Columns | None) -> list[str]:
        """Take a whole number for a position, unless a column has it as its name."""
        if columns is None:
            return []
        names, keys = self._columns, [columns] if isinstance(columns, str | int) else columns
        indices = range(len(names))
        return [names[int(k)] if k in indices and str(k) not in names else str(k) for k in keys]

    def _table(self, X: Any, *, reset: bool = False) -> dict[str, Any]:
        """Return the columns by name. As in all of scikit-learn, they keep training's order."""
        if not reset:
            check_is_fitted(self)
        if hasattr(X, "iloc") and X.ndim == 2:
            validate_data(self, X, reset=reset, skip_check_array=True)
            pairs = list(X.items())
        elif narwhals.dependencies.is_into_dataframe(X):
            validate_data(self, X, reset=reset, skip_check_array=True)
            arrow = arrow_table(X)
            pairs = list(zip(arrow.column_names, arrow.columns, strict=True))
        else:
            options = {"dtype": None, "ensure_all_finite": False}
            X = validate_data(self, X, reset=reset, ensure_min_samples=2 if reset else 1, **options)
            pairs = [(f"f{index}", column) for index, column in enumerate(X.T)]
        names = [str(name).strip() for name, _ in pairs] if reset else self._columns
        if len({*names}) < len(names):
            raise GradwoodError("Two columns of X have the same name. Rename one of them.")
        return {name: column for name, (_, column) in zip(names, pairs, strict=True)}


@dataclass(kw_only=True, eq=False, repr=False)
class GradwoodClassifier(ClassifierMixin, _Estimator):
    """A classifier for any labels. Its parameters are `gradwood.fit`'s, and `model_` the result."""

    __module__ = "gradwood"  # the name that pickles keep
    positive: Any = None
    threshold: float | str | None = None

    def _encode_target(self, y: Array) -> tuple[Array, dict[str, Any]]:
        self.classes_, labels = _classes(y)
        if len(self.classes_) < 2:
            raise GradwoodError("y has only one class, and a classifier needs two or more.")
        if len(self.classes_) > 2:
            return labels, {"task": "multiclass"}
        positive = choose_positive(self.classes_.tolist(), np.bincount(labels), self.positive)
        return labels, {"task": "binary", "positive": positive}

    def _with_class_names(self, model: Model) -> Model:
        """Training saw positions, since it would read a label such as "NA" as a missing one."""
        names = self.classes_.tolist()
        if {*map(type, names)} not in ({bool}, {int}, {float}, {str}):
            names = [str(name) for name in names]
        is_storable = names == sorted({*names})
        return with_classes(model, names) if is_storable else model

    def predict_proba(self, X: Any) -> Array:
        """Return (rows, classes) probabilities, in the order of `classes_`."""
        table = self._table(X)
        probabilities = self.model_.predict_proba(table).astype(np.float64)
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> Array:
        """Return each row's likeliest class."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]


class GradwoodRegressor(RegressorMixin, _Estimator):
    """A regressor. Its parameters are `gradwood.fit`'s, and `model_` is the result."""

    __module__ = "gradwood"  # the name that pickles keep

    def _encode_target(self, y: Array) -> tuple[Array, dict[str, Any]]:
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        task = implied_task(self.set or {}) or "regression"
        if task in ("binary", "multiclass"):
            raise GradwoodError("That objective is for classes. Use GradwoodClassifier.")
        return y, {"task": task}

    def predict(self, X: Any) -> Array:
        """Return a number for each row."""
        table = self._table(X)
        return self.model_.predict(table).astype(np.float64)

    def predict_interval(self, X: Any, level: float = 0.9) -> Array:
        """Return (rows, 2): lower and upper bounds that hold this share of new rows' targets."""
        table = self._table(X)
        return self.model_.predict_interval(table, level).astype(np.float64)


def _classes(y: Array) -> tuple[Array, Array]:
    """Return the distinct labels in order, and each row's position among them."""
    try:
        classes, positions = np.unique(y, return_inverse=True)
        is_complete = all(c is not None and c == c and c not in _INFINITE for c in classes)
    except TypeError:  # None and pandas's NA don't sort, nor does text among numbers
        is_complete = False
    if not is_complete:
        raise GradwoodError(
            "Input y contains NaN, None or infinity, or mixes text with numbers. Give every row a "
            "label, and all of one type."
        )
    is_fractional = any(isinstance(label, float) and label % 1 for label in classes.tolist())
    if is_fractional and len(classes) > _MAX_FRACTIONAL_CLASSES:
        raise GradwoodError(
            "Unknown label type: y is continuous. Use GradwoodRegressor to predict a number."
        )
    return classes, positions


def _checked_weights(values: Any) -> Array:
    weights = check_array(values, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.ndim != 1 or weights.min() < 0 or not weights.any():
        raise GradwoodError(
            "sample_weight needs one weight for each row: none negative, and some above zero."
        )
    return weights


def _add_column(table: dict[str, Any], name: str, values: Any) -> str:
    """Add a column under a name that is free, and return the name."""
    check_consistent_length(next(iter(table.values()), values), values)
    while name.lower() in (taken.lower() for taken in table):
        name += "_"
    table[name] = values
    return name
