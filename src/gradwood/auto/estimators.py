"""`fit` as scikit-learn's estimators."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gradwood.auto.fitting import fit
from gradwood.auto.model import Model
from gradwood.auto.reading import Names
from gradwood.auto.settings import implied_task
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, import_extra

if not TYPE_CHECKING:
    import_extra("sklearn", "sklearn", "An estimator")

import narwhals
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data


class _Estimator(BaseEstimator):
    model_: Model

    def __init__(
        self,
        *,
        model: str = "trees",
        effort: str = "normal",
        time_limit: float | None = None,
        metric: str | None = None,
        set: Mapping[str, Any] | None = None,
        drop: Names = (),
        categorical: Names = (),
        threads: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.model = model
        self.effort = effort
        self.time_limit = time_limit
        self.metric = metric
        self.set = set
        self.drop = drop
        self.categorical = categorical
        self.threads = threads
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.non_deterministic = self.time_limit is not None
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def fit(
        self, X: Any, y: Any, *, weight: Any = None, split_by: Any = None, time: Any = None
    ) -> Self:
        """Train on an array or a raw data frame. Each keyword is a column's name, or its values."""
        table = self._table(X, reset=True)
        self._columns = list(table)
        if y is None:
            raise GradwoodError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        task, labels = self._labels(column_or_1d(y, warn=True))
        target = _add_column(table, "target", labels)
        roles: dict[str, Any] = {
            role: given
            if given is None or isinstance(given, str)
            else _add_column(table, role, given)
            for role, given in {"weight": weight, "split_by": split_by, "time": time}.items()
        }
        keywords = self.get_params(deep=False)
        seed = keywords.pop("random_state")
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31 - 1)
        self.model_ = fit(table, target, task=task, seed=int(seed), **roles, **keywords)
        return self

    @property
    def feature_importances_(self) -> Array:
        """Each column's share of the splits' gain."""
        check_is_fitted(self)
        shares = self.model_.inspect()["importance"]
        return np.array([shares.get(name, 0.0) for name in self._columns])

    def _labels(self, y: Array) -> tuple[str, Array]:
        """Return the task, and the labels as numbers."""
        raise NotImplementedError

    def _table(self, X: Any, *, reset: bool = False) -> dict[str, Any]:
        """Return the columns by name. As in all of scikit-learn, they keep training's order."""
        if not reset:
            check_is_fitted(self)
        if hasattr(X, "iloc") and X.ndim == 2:
            validate_data(self, X, reset=reset, skip_check_array=True)
            pairs = list(X.items())
        elif narwhals.dependencies.is_into_dataframe(X):
            validate_data(self, X, reset=reset, skip_check_array=True)
            arrow = narwhals.from_native(X, eager_only=True).to_arrow()
            pairs = list(zip(arrow.column_names, arrow.columns, strict=True))
        else:
            fewest = 2 if reset else 1
            options = {"dtype": None, "ensure_all_finite": False, "ensure_min_samples": fewest}
            X = validate_data(self, X, reset=reset, **options)
            pairs = [(f"f{place}", column) for place, column in enumerate(X.T)]
        names = [str(name).strip() for name, _ in pairs] if reset else self._columns
        if len({*names}) < len(names):
            raise GradwoodError("Two columns of X have the same name. Rename one of them.")
        return {name: column for name, (_, column) in zip(names, pairs, strict=True)}


class GradwoodClassifier(ClassifierMixin, _Estimator):
    """A classifier for any labels. Its parameters are `gradwood.fit`'s, and `model_` the result."""

    def _labels(self, y: Array) -> tuple[str, Array]:
        if any(label is None or label != label for label in y.tolist()):
            raise GradwoodError("Input y contains NaN or None. Drop those rows, or label them.")
        check_classification_targets(y)
        self.classes_, positions = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise GradwoodError("y has only one class, and a classifier needs two or more.")
        return "binary" if len(self.classes_) == 2 else "multiclass", positions

    def predict_proba(self, X: Any) -> Array:
        """Return (rows, classes) probabilities, in the order of `classes_`."""
        table = self._table(X)
        chances = self.model_.predict_proba(table).astype(np.float64)
        return chances / chances.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> Array:
        """Return each row's likeliest class."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]


class GradwoodRegressor(RegressorMixin, _Estimator):
    """A regressor. Its parameters are `gradwood.fit`'s, and `model_` is the result."""

    def _labels(self, y: Array) -> tuple[str, Array]:
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        return implied_task(self.set or {}) or "regression", y

    def predict(self, X: Any) -> Array:
        """Return a number for each row."""
        table = self._table(X)
        return self.model_.predict(table).astype(np.float64)

    def predict_interval(self, X: Any, level: float = 0.9) -> Array:
        """Return (rows, 2): lower and upper bounds that hold this share of new rows' targets."""
        table = self._table(X)
        return self.model_.predict_interval(table, level).astype(np.float64)


def _add_column(table: dict[str, Any], name: str, values: Any) -> str:
    """Add a column under a name that is free, and return the name."""
    check_consistent_length(next(iter(table.values()), values), values)
    while name in (taken.lower() for taken in table):
        name += "_"
    table[name] = values
    return name
