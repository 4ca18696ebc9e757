"""The folds of `cv`: how rows are divided, and the objects that callbacks get."""

from typing import Any

import numpy as np

from gradwood.boost.data.dmatrix import DMatrix, dataset_of
from gradwood.boost.params.table import Arguments
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, import_extra
from gradwood.xgb._core.booster import BestRound, Booster


def split_rows(
    data: DMatrix, nfold: int, stratified: bool, folds: Any, seed: int, shuffle: bool
) -> list[tuple[Any, Any]]:
    """Return each fold's training and test rows: the same ones as XGBoost for the same seed."""
    if folds is None and stratified:
        selection = import_extra("sklearn.model_selection", "sklearn", "Stratified cv")
        folds = selection.StratifiedKFold(nfold, shuffle=True, random_state=seed)
    if hasattr(folds, "split"):
        folds = folds.split(np.empty(data.num_row()), data.get_label())
    if folds is not None:
        given = [(np.asarray(train), np.asarray(test)) for train, test in folds]
        if not given:
            raise GradwoodError("`folds` is empty. Give pairs of (training rows, test rows).")
        return given

    bounds = dataset_of(data).group_bounds
    units, count = ("rows", data.num_row()) if bounds is None else ("queries", len(bounds) - 1)
    if not 2 <= nfold <= count:
        raise GradwoodError(f"nfold must be from 2 to the {count} {units}, not {nfold}.")
    order = np.random.RandomState(seed).permutation(count) if shuffle else np.arange(count)
    parts = np.array_split(order, nfold)
    if bounds is not None:
        parts = [np.concatenate([np.arange(*bounds[q : q + 2]) for q in part]) for part in parts]
    return [(np.concatenate(parts[:k] + parts[k + 1 :]), parts[k]) for k in range(nfold)]


def take_fold(data: DMatrix, rows: Array) -> DMatrix:
    """Return a matrix of the rows, which keep their queries and the queries' weights."""
    fold = data.slice(rows, allow_groups=True)
    bounds = dataset_of(data).group_bounds
    if bounds is not None:
        queries = np.searchsorted(bounds, rows, "right") - 1
        starts = np.flatnonzero(np.diff(queries, prepend=-1))
        if len(np.unique(queries)) < len(starts):
            raise GradwoodError("A fold scatters a query's rows. List each query's rows together.")
        fold.set_group(np.diff(starts, append=len(rows)))
        if len(weights := data.get_weight()) == len(bounds) - 1:
            fold.set_weight(weights[queries[starts]])
    return fold


class CVPack:
    """One fold: `dtrain`, `dtest` and the Booster `bst`, whose methods it also answers to."""

    def __init__(self, dtrain: DMatrix, dtest: DMatrix, param: Arguments) -> None:
        self.dtrain, self.dtest = dtrain, dtest
        self.watchlist = [(dtrain, "train"), (dtest, "test")]
        self.bst = Booster(param, [dtrain, dtest])

    def __getattr__(self, name: str) -> Any:
        if name == "bst" or name.startswith("_"):  # asked while unpickling
            raise AttributeError(name)
        return getattr(self.bst, name)


class PackedBooster(BestRound):
    """The `model` that callbacks get under `cv`. `cvfolds` holds the folds."""

    def __init__(self, cvfolds: list[CVPack]) -> None:
        self.cvfolds = cvfolds

    def set_attr(self, **kwargs: Any) -> None:
        for fold in self.cvfolds:
            fold.bst.set_attr(**kwargs)

    def set_param(self, params: Arguments | str, value: Any = None) -> None:
        for fold in self.cvfolds:
            fold.bst.set_param(params, value)

    def attr(self, key: str) -> str | None:
        return self.cvfolds[0].bst.attr(key)

    def num_boosted_rounds(self) -> int:
        return self.cvfolds[0].bst.num_boosted_rounds()
