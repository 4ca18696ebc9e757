"""`train` and `cv`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gradwood.boost.data.dmatrix import DMatrix
from gradwood.boost.folds import FoldBoosting
from gradwood.boost.learner_core import metrics_of
from gradwood.boost.params.table import Arguments, as_pairs
from gradwood.boost.trainable import Boosting, CustomMetric
from gradwood.runtime.errors import GradwoodError
from gradwood.xgb import collective
from gradwood.xgb._core.booster import (
    Booster,
    ModelIn,
    check_evals,
    check_trainable,
    require_matrix,
)
from gradwood.xgb._core.matrices import QuantileDMatrix
from gradwood.xgb._core.positional import tolerate_positional
from gradwood.xgb._core.tree_table import frame_or_plain
from gradwood.xgb._training.adapter import Callbacks
from gradwood.xgb._training.folds import CVPack, PackedBooster, split_rows, take_fold
from gradwood.xgb.callback import EvalsLog
from gradwood.xgb.objective import Objective, PlainObjective, with_round

__all__ = ["CVPack", "cv", "train"]


@tolerate_positional
def train(
    params: Arguments,
    dtrain: DMatrix,
    num_boost_round: int = 10,
    *,
    evals: Iterable[tuple[DMatrix, str]] | None = None,
    obj: Objective | PlainObjective | None = None,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    evals_result: EvalsLog | None = None,
    verbose_eval: bool | int | None = True,
    xgb_model: ModelIn | None = None,
    callbacks: Sequence[Any] | None = None,
    custom_metric: CustomMetric | None = None,
) -> Booster:
    """Train for `num_boost_round` rounds, from scratch or on from a copy of `xgb_model`.

    Early stopping watches the last metric of the last of `evals`, and keeps the rounds after
    `best_iteration`. `obj(margins, dtrain)` returns gradients and hessians. `custom_metric` takes
    (predictions, matrix), or margins if `obj` is given, and returns (name, score).
    """
    require_matrix(dtrain, "Invalid training matrix")
    evals = list(evals or ())
    check_evals(evals)
    for data, name in evals:
        if isinstance(data, QuantileDMatrix) and data is not dtrain and data.ref is not dtrain:
            raise GradwoodError(
                "Training dataset should be used as a reference when constructing the "
                f"`QuantileDMatrix` for evaluation. Give {name!r} ref=dtrain, or make it a DMatrix."
            )
    hooks = Callbacks(callbacks, bool(evals), verbose_eval, False, early_stopping_rounds, maximize)
    booster = Booster(params, [dtrain, *(data for data, _ in evals)], xgb_model)
    check_trainable(booster, dtrain)
    if num_boost_round > 0:  # or estimators would go on ignoring all rounds after the old best
        booster.set_attr(best_iteration=None, best_score=None)
    objective = None if obj is None else with_round(obj)
    booster = hooks.run(
        booster,
        num_boost_round,
        lambda model: Boosting(model.learner, dtrain, evals, objective, custom_metric),
    )
    if evals_result is not None:
        evals_result.update(hooks.log)
    return booster.reset()


@tolerate_positional
def cv(
    params: Arguments,
    dtrain: DMatrix,
    num_boost_round: int = 10,
    *,
    nfold: int = 3,
    stratified: bool = False,
    folds: Any = None,
    metrics: str | Iterable[str] = (),
    obj: Objective | PlainObjective | None = None,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    fpreproc: Callable[[DMatrix, DMatrix, dict[str, Any]], Any] | None = None,
    as_pandas: bool = True,
    verbose_eval: bool | int | None = None,
    show_stdv: bool = True,
    seed: int = 0,
    callbacks: Sequence[Any] | None = None,
    shuffle: bool = True,
    custom_metric: CustomMetric | None = None,
) -> Any:
    """Cross-validate. Return each round's `{train,test}-<metric>-{mean,std}` over the folds.

    `folds` is a scikit-learn splitter or a list of (training rows, test rows). `metrics` replaces
    `eval_metric`. `fpreproc(dtrain, dtest, params)` returns those three for one fold. After an
    early stop, the table ends at the best round.
    """
    if collective.is_distributed():  # a fold's rows are shuffled, so they are not in rank order
        raise GradwoodError(
            "xgb.cv does not run on several workers. Call it outside gradwood.distributed(), or "
            "call xgb.train on each fold."
        )
    require_matrix(dtrain, "cv takes a DMatrix")
    if isinstance(dtrain, QuantileDMatrix):
        raise GradwoodError("`QuantileDMatrix` is not yet supported by cv. Use a DMatrix.")
    hooks = Callbacks(callbacks, True, verbose_eval, show_stdv, early_stopping_rounds, maximize)
    pairs = as_pairs(params)
    metrics = metrics or [
        metric
        for name, value in pairs
        if name == "eval_metric" and value is not None
        for metric in ([value] if isinstance(value, str) else value)
    ]
    packs = []
    for sides in split_rows(dtrain, nfold, stratified, folds, seed, shuffle):
        fold_train, fold_test = (take_fold(dtrain, rows) for rows in sides)
        fold_params = {name: value for name, value in pairs if name != "eval_metric"}
        if fpreproc is not None:
            fold_train, fold_test, fold_params = fpreproc(fold_train, fold_test, fold_params)
        packs.append(
            CVPack(fold_train, fold_test, [*fold_params.items(), ("eval_metric", metrics)])
        )

    objective = None if obj is None else with_round(obj)

    def boosting(fold: CVPack) -> Boosting:
        return Boosting(fold.bst.learner, fold.dtrain, fold.watchlist, objective, custom_metric)

    packed = hooks.run(
        PackedBooster(packs),
        num_boost_round,
        lambda model: FoldBoosting([boosting(fold) for fold in model.cvfolds]),
    )
    best = packed.attr("best_iteration")
    end = int(best) + 1 if hooks.stopped_early and best is not None else None
    built_in = {metric.name for metric in metrics_of(packs[0].bst.learner)}
    columns = [(data, metric) for data in hooks.log for metric in hooks.log[data]]
    table = {
        f"{data}-{metric}-{statistic}": [score[position] for score in hooks.log[data][metric][:end]]
        for data, metric in sorted(columns, key=lambda column: column[1] not in built_in)
        for position, statistic in enumerate(("mean", "std"))
    }
    return frame_or_plain(table, as_pandas)
