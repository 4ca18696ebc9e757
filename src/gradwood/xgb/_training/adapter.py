"""XGBoost's callbacks on the shared loop."""

from collections.abc import Callable, Sequence
from typing import Any

from gradwood import loop
from gradwood.boost.folds import FoldBoosting
from gradwood.boost.trainable import Boosting
from gradwood.runtime.errors import GradwoodError
from gradwood.xgb.callback import EarlyStopping, EvalsLog, EvaluationMonitor, TrainingCallback

Scored = Boosting | FoldBoosting

_HOOKS = ("before_training", "before_iteration", "after_iteration", "after_training")


class Callbacks(loop.Callback):
    """The callbacks of one call of `train` or `cv`, in either XGBoost's style or the loop's.

    XGBoost's are known by their methods, so one derived from XGBoost's class works too.
    """

    def __init__(
        self,
        given: Sequence[Any] | None,
        evaluates: bool,
        verbose_eval: bool | int | None,
        show_stdv: bool,
        early_stopping_rounds: int | None,
        maximize: bool | None,
    ) -> None:
        if isinstance(given, TrainingCallback | loop.Callback):
            raise TypeError(f"`callbacks` takes a list: write [{type(given).__name__}(...)].")
        distinct = list({id(each): each for each in given or ()}.values())
        self._native = [each for each in distinct if isinstance(each, loop.Callback)]
        self._adapted = [each for each in distinct if not isinstance(each, loop.Callback)]
        for each in self._adapted:
            if not all(hasattr(each, hook) for hook in _HOOKS):
                raise TypeError(
                    f"A callback must be an instance of `TrainingCallback`, not {each!r}."
                )
        self._evaluates = evaluates
        if verbose_eval and evaluates:
            self._adapted.append(EvaluationMonitor(period=int(verbose_eval), show_stdv=show_stdv))
        if early_stopping_rounds:
            self._adapted.append(EarlyStopping(rounds=early_stopping_rounds, maximize=maximize))
        self._model: Any = None
        self.log: EvalsLog = {}
        self.stopped_early = False

    def run(self, model: Any, rounds: int, make_trainable: Callable[[Any], Scored]) -> Any:
        """Train, and return the model that the callbacks hand back."""
        if rounds % 1:
            raise GradwoodError(
                f"`num_boost_round` or `n_estimators` must be a whole number, not {rounds}."
            )
        self._model = self._pass_through("before_training", model)
        self._trainable = make_trainable(self._model)
        # Each event that has a listener costs microseconds a round.
        listeners: list[loop.Callback] = [self] if self._adapted or self._evaluates else []
        if early := [each for each in self._adapted if _acts_before_rounds(each)]:
            listeners.append(_BeforeRounds(early, self._model, self.log))
        result = loop.run(self._trainable, max(int(rounds), 0), listeners + self._native)
        self.stopped_early = result.stopped_early
        return self._pass_through("after_training", self._model)

    def _pass_through(self, hook: str, model: Any) -> Any:
        for each in self._adapted:
            returned = getattr(each, hook)(model)
            if not isinstance(returned, type(model)):
                raise TypeError(f"{type(each).__name__}.{hook} should return the model.")
            model = returned
        return model

    def on_epoch_end(self, context: loop.CallbackContext) -> loop.CallbackAction | None:
        for data, metric, score in self._trainable.scores:
            self.log.setdefault(data, {}).setdefault(metric, []).append(score)
        stop = False
        for each in self._adapted:
            stop = each.after_iteration(self._model, context.epoch, self.log) or stop
        return loop.CallbackAction.STOP if stop else None


def _acts_before_rounds(callback: Any) -> bool:
    function = getattr(callback.before_iteration, "__func__", None)
    return function is not TrainingCallback.before_iteration


class _BeforeRounds(loop.Callback):
    def __init__(self, callbacks: Sequence[Any], model: Any, log: EvalsLog) -> None:
        self._callbacks, self._model, self._log = callbacks, model, log

    def on_epoch_begin(self, context: loop.CallbackContext) -> loop.CallbackAction | None:
        stop = False
        for each in self._callbacks:
            stop = each.before_iteration(self._model, context.epoch, self._log) or stop
        return loop.CallbackAction.STOP if stop else None
