"""Callbacks in XGBoost's style, for `train`, `cv` and the estimators."""

import math
import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from gradwood import loop
from gradwood.runtime.errors import GradwoodError, suggest
from gradwood.runtime.files import StrPath, atomic_writer, locked
from gradwood.runtime.naming import free_name
from gradwood.xgb import collective
from gradwood.xgb._core.positional import tolerate_positional
from gradwood.xgb._core.saved_models import same_job

#: Set name -> metric name -> a score for each round. Under `cv` a score is (mean, deviation).
EvalsLog: TypeAlias = dict[str, dict[str, list[Any]]]


class TrainingCallback:
    """Override any of the four methods. `epoch` counts from 0 in each call of `train`."""

    EvalsLog: TypeAlias = EvalsLog

    def before_training(self, model: Any) -> Any:
        """Return the model to train."""
        return model

    def after_training(self, model: Any) -> Any:
        """Return the model to hand back."""
        return model

    def before_iteration(self, model: Any, epoch: int, evals_log: EvalsLog) -> bool:
        """Return True to stop before this round."""
        return False

    def after_iteration(self, model: Any, epoch: int, evals_log: EvalsLog) -> bool:
        """Return True to stop after this round."""
        return False


class LearningRateScheduler(TrainingCallback):
    """After round i, set the learning rate to `learning_rates[i]` or `learning_rates(i)`.

    The first round therefore runs at the rate in the parameters.
    """

    def __init__(self, learning_rates: Callable[[int], float] | Sequence[float]) -> None:
        if not callable(learning_rates) and not hasattr(learning_rates, "__len__"):
            raise TypeError(
                "Invalid learning rates: give a function of the round or a sequence, "
                f"not {type(learning_rates).__name__}."
            )
        self.learning_rates = (
            learning_rates if callable(learning_rates) else list(learning_rates).__getitem__
        )
        self._count = math.inf if callable(learning_rates) else len(learning_rates)

    def after_iteration(self, model: Any, epoch: int, evals_log: EvalsLog) -> bool:
        if epoch >= self._count:
            raise IndexError(
                f"LearningRateScheduler has {self._count} rates. Give one for every round."
            )
        model.set_param("learning_rate", self.learning_rates(epoch))
        return False


class EarlyStopping(TrainingCallback):
    """Stop once a metric has gone `rounds` rounds without improving by more than `min_delta`.

    It watches the last metric of the last evaluation set unless told otherwise, and sets the
    model's `best_iteration` and `best_score`. `save_best` drops the rounds after the best.
    """

    @tolerate_positional
    def __init__(
        self,
        *,
        rounds: int,
        metric_name: str | None = None,
        data_name: str | None = None,
        maximize: bool | None = None,
        save_best: bool | None = False,
        min_delta: float = 0.0,
    ) -> None:
        if not rounds >= 0:
            raise GradwoodError(f"Early stopping needs 0 or more rounds, not {rounds}.")
        if not min_delta >= 0:
            raise GradwoodError(f"min_delta must be greater or equal to 0, not {min_delta}.")
        self.rounds = rounds
        self.metric_name = metric_name
        self.data = data_name
        self.maximize = maximize
        self.save_best = save_best
        self._min_delta = min_delta
        self._reset(starting_round=0)

    def _reset(self, starting_round: int) -> None:
        self.starting_round = starting_round
        self.current_rounds = 0
        self.stopping_history: EvalsLog = {}
        self.best_scores: EvalsLog = {}
        self._rule: loop.EarlyStopping | None = None

    def before_training(self, model: Any) -> Any:
        if self.save_best and hasattr(model, "cvfolds"):
            raise GradwoodError("`save_best` is not applicable to `cv`, which returns no model.")
        if self.save_best and model.learner.parameters["booster"] == "gblinear":
            raise GradwoodError("`save_best` is not applicable to gblinear, which has no rounds.")
        self._reset(model.num_boosted_rounds())
        return model

    def after_iteration(self, model: Any, epoch: int, evals_log: EvalsLog) -> bool:
        if not evals_log:
            raise GradwoodError(
                "Must have at least 1 validation dataset for early stopping. Give `evals` to "
                "`train`, or `eval_set` to `fit`; in a search or a Pipeline, to its own `fit`."
            )
        data = _choose(self.data, evals_log, "dataset")
        metric = _choose(self.metric_name, evals_log[data], "metric")
        score = evals_log[data][metric][-1]
        self.stopping_history.setdefault(data, {}).setdefault(metric, []).append(score)
        if self._rule is None:
            maximize = _higher_is_better(metric) if self.maximize is None else self.maximize
            self._rule = loop.EarlyStopping(self.rounds, self._min_delta, maximize=maximize)
        action = self._rule.on_epoch_end(loop.CallbackContext(epoch, val_loss=_mean(score)))
        self.current_rounds += 1
        # The first round stands as the best until there is one, even if its score is NaN.
        if self._rule.best_epoch == epoch or not self.best_scores:
            self.best_scores.setdefault(data, {}).setdefault(metric, []).append(score)
            model.set_attr(best_score=_mean(score), best_iteration=self.starting_round + epoch)
            self.current_rounds = 0
        return action is loop.CallbackAction.STOP

    def after_training(self, model: Any) -> Any:
        self._rule = None  # or it would go into the pickle of an estimator
        if not self.save_best or not self.best_scores:
            return model
        best = model[: model.best_iteration + 1]
        best.set_attr(best_score=model.best_score, best_iteration=model.best_iteration)
        return best


class EvaluationMonitor(TrainingCallback):
    """Print the scores of every `period`-th round, and of the last."""

    def __init__(
        self,
        rank: int = 0,
        period: int = 1,
        show_stdv: bool = False,
        logger: Callable[[str], None] = collective.communicator_print,
    ) -> None:
        if period < 1:
            raise GradwoodError(f"period must be 1 or more, not {period}.")
        self.printer_rank = rank
        self.period = period
        self.show_stdv = show_stdv
        self._logger = logger
        self._unprinted: tuple[int, EvalsLog] | None = None

    def after_iteration(self, model: Any, epoch: int, evals_log: EvalsLog) -> bool:
        if evals_log and collective.get_rank() == self.printer_rank:
            self._unprinted = epoch, evals_log
            if epoch % self.period == 0:
                self._print()
        return False

    def after_training(self, model: Any) -> Any:
        self._print()
        return model

    def _print(self) -> None:
        if self._unprinted is None:
            return
        epoch, evals_log = self._unprinted
        self._unprinted = None
        line = f"[{epoch}]"
        for data, metrics in evals_log.items():
            for metric, scores in metrics.items():
                line += f"\t{data}-{metric}:{_mean(scores[-1]):.5f}"
                if self.show_stdv and isinstance(scores[-1], tuple):
                    line += f"+{scores[-1][1]:.5f}"
        self._logger(line + "\n")


class TrainingCheckPoint(TrainingCallback):
    """Every `interval` rounds, save the model as `directory/name_<round>.ubj`, or `.pkl`.

    That replaces only a model with the same features, objective and outputs. Beside any other file
    of that name it writes `name_<round>-2.ubj`, and says so.
    """

    default_format = "ubj"

    def __init__(
        self, directory: StrPath, name: str = "model", as_pickle: bool = False, interval: int = 100
    ) -> None:
        if interval < 1:
            raise GradwoodError(f"interval must be 1 or more, not {interval}.")
        self._directory = Path(directory).expanduser()
        self._name = name
        self._as_pickle = as_pickle
        self._interval = interval
        self._starting_round = 0

    def before_training(self, model: Any) -> Any:
        if collective.get_rank() == 0:
            self._directory.mkdir(parents=True, exist_ok=True)
        self._starting_round = model.num_boosted_rounds()
        return model

    def after_iteration(self, model: Any, epoch: int, evals_log: EvalsLog) -> bool:
        if epoch == 0 or epoch % self._interval or collective.get_rank() != 0:
            return False
        suffix = "pkl" if self._as_pickle else self.default_format
        path = self._directory / f"{self._name}_{self._starting_round + epoch}.{suffix}"
        content = pickle.dumps(model) if self._as_pickle else model.save_raw(suffix)
        with locked(self._directory):
            free = free_name(path, lambda old: same_job(old, content))
            with atomic_writer(free) as stream:
                stream.write(content)
        if free != path:
            warnings.warn(f"{path} is not this model's, so the checkpoint is {free}.", stacklevel=2)
        return False


def _choose(name: str | None, among: Mapping[str, Any], kind: str) -> str:
    if not name:
        return next(reversed(list(among)))
    if name not in among:
        raise GradwoodError(
            f"No {kind} named: {name}. There are: {', '.join(among)}.{suggest(name, among)}"
        )
    return name


def _higher_is_better(metric: str) -> bool:
    """Go by the name, as XGBoost does, since that is all a callback is told of a metric."""
    prefixes = ("auc", "pre", "map", "ndcg", "ams@", "interval-regression-accuracy")
    return metric.startswith(prefixes) and not metric.startswith("mape")


def _mean(score: float | tuple[float, float]) -> float:
    return score[0] if isinstance(score, tuple) else score
