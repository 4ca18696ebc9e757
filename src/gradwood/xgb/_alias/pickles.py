"""Under the alias, XGBoost's pickles open as gradwood's objects, and ours still name gradwood.

Pickles store the names `home` and `new_estimator`, so those must stay here.
"""

import copyreg
import json
from functools import partialmethod
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from gradwood.boost.formats.xgboost import json_text, ubjson
from gradwood.boost.formats.xgboost.fields import Fields
from gradwood.runtime.errors import GradwoodError
from gradwood.xgb import callback
from gradwood.xgb._alias.inheritance import take_up
from gradwood.xgb._core.booster import Booster

_restore_booster = Booster.__setstate__
#: Where XGBoost's callbacks keep their constructors' arguments, if ours keep other things.
_CALLBACK_ARGUMENTS: dict[Any, tuple[str, ...]] = {
    callback.EvaluationMonitor: ("printer_rank", "period", "show_stdv"),
    callback.LearningRateScheduler: ("learning_rates",),
    callback.TrainingCheckPoint: ("_path", "_name", "_as_pickle", "_iterations"),
}


def home() -> str:
    """Return the estimators' true module, as a pickle that holds one is opened."""
    take_up()
    return "gradwood.xgb.sklearn"


def new_estimator(name: str) -> Any:
    return object.__new__(getattr(import_module(home()), name))


class _XGBoostModule(str):
    """Reads as XGBoost's module, and is pickled as ours.

    Or else a pickled class, such as FLAML keeps, would be XGBoost's wherever the alias is absent.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return home, ()


def rename_estimators(sklearn: ModuleType) -> None:
    """Give the estimators XGBoost's `__module__`, by which skforecast and others know them."""
    for name in (name for name in vars(sklearn) if name.startswith("XGB")):
        estimator = getattr(sklearn, name)
        estimator.__module__ = _XGBoostModule(sklearn.__name__)
        copyreg.pickle(estimator, _reduce)  # protocols before 4 write a class's module as text
    sklearn.XGBModel.__setstate__ = _set_estimator_state


def _reduce(estimator: Any) -> tuple[Any, ...]:
    return new_estimator, (type(estimator).__name__,), estimator.__getstate__()


def _set_estimator_state(estimator: Any, state: dict[str, Any]) -> None:
    """Add what XGBoost works out on demand, and the parameters that its older releases lacked."""
    base = import_module(home()).XGBModel
    super(base, estimator).__setstate__(vars(base()) | state)
    if "n_classes_" in state and "classes_" not in state:
        estimator.classes_ = np.arange(state["n_classes_"])
        if state["objective"] == "multi:softprob":
            estimator._chosen = state["objective"]


def accept_states() -> None:
    """Let a Booster, and the callbacks that an estimator holds, take XGBoost's state."""
    Booster.__setstate__ = _set_booster_state  # type: ignore[assignment, method-assign]
    for kind, names in _CALLBACK_ARGUMENTS.items():
        kind.__setstate__ = partialmethod(_set_callback_state, kind, names)


def _set_callback_state(
    each: Any, kind: Any, names: tuple[str, ...], state: dict[str, Any]
) -> None:
    if state.keys() >= set(names):
        kind.__init__(each, *(state[name] for name in names))
    vars(each).update(state)


def _set_booster_state(booster: Booster, state: dict[str, Any]) -> None:
    if "handle" not in state:
        return _restore_booster(booster, state)
    snapshot = state["handle"] or b""  # the model and its configuration, in one document
    if snapshot[:1] != b"{":
        raise GradwoodError(
            "This pickle is from an XGBoost older than 1.6. Open it with the release that wrote "
            "it, and call save_model('model.json')."
        )
    Booster.__init__(booster, model_file=snapshot)
    document = (json_text if snapshot[1:2] == b'"' else ubjson).loads(snapshot)
    config = Fields(document, "the pickle").child("Config").entries
    booster.load_config(json.dumps(config, default=lambda numbers: numbers.tolist()))
    if config["version"][0] < 2:  # which stored its choice for `auto`, as if it were the user's
        booster.set_param("tree_method", "auto")
    for name, value in state.items():  # older releases kept names and the best round here
        if name not in ("handle", "learner") and value is not None:
            setattr(booster, name, value)
