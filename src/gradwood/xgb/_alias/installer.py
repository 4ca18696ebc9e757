"""`install`, and the modules that it puts in the place of XGBoost's."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from gradwood.runtime.errors import GradwoodError
from gradwood.xgb._alias import pickles
from gradwood.xgb._alias.inheritance import STAND_IN, hand_down

_PUBLIC = ("callback", "collective", "config", "core", "interpret", "objective", "plotting")


def install() -> None:
    """Make `import xgboost` give gradwood, here and in the processes that this one starts.

    Call it before anything imports XGBoost. Calling it again does nothing.
    """
    if (present := sys.modules.get("xgboost")) is not None:
        if getattr(present, "__file__", None) != str(STAND_IN):
            raise GradwoodError(
                "XGBoost itself has already been imported, so some code would go on using it. Call "
                "gradwood.xgb.install() before any other import, or run the program with "
                "`python -m gradwood.xgb`. In a notebook, restart the kernel first."
            )
        if hasattr(present, "Booster"):
            return
    sys.modules.update(_modules())
    hand_down()


def _modules() -> dict[str, ModuleType]:
    """Return copies of the public modules, so that a tool which patches them leaves ours alone.

    All are loaded at once, as XGBoost's are, since shap looks for them without importing them.
    """
    ours, has_sklearn = sys.modules["gradwood.xgb"], find_spec("sklearn") is not None
    names = [*_PUBLIC, "training", *["sklearn"] * has_sklearn]
    parts = {name: _copy(import_module(f"gradwood.xgb.{name}"), f".{name}") for name in names}
    top = _copy(ours, "")
    exported = [name for name in ours.__all__ if hasattr(top, name)]
    vars(top).update(parts, __path__=[], __version__=ours.__version__, __all__=exported)
    # onnxmltools checks that this function exists, and never calls it.
    vars(parts["core"])["_LIB"] = SimpleNamespace(XGBoosterDumpModelEx=_no_c_interface)
    pickles.accept_states()
    if has_sklearn:
        _fit_through(parts["sklearn"])
        pickles.rename_estimators(parts["sklearn"])
    return {module.__name__: module for module in (top, *parts.values())}


def _copy(source: ModuleType, suffix: str) -> ModuleType:
    module = ModuleType(f"xgboost{suffix}", source.__doc__)
    vars(module).update({name: getattr(source, name) for name in dir(source) if name[0] != "_"})
    module.__file__ = str(STAND_IN)
    module.__spec__ = ModuleSpec(module.__name__, None, origin=module.__file__)
    return module


def _no_c_interface(*_: object) -> NoReturn:
    raise GradwoodError("gradwood has no C interface. Call Booster.get_dump instead.")


def _fit_through(sklearn: ModuleType) -> None:
    """Have `fit` call whatever `xgboost.sklearn.train` is then: MLflow logs by patching it."""
    estimator = vars(import_module("gradwood.xgb._sklearn.estimator"))

    def train(*args: Any, **kwargs: Any) -> Any:
        return sklearn.train(*args, **kwargs)

    vars(sklearn)["train"], estimator["train"] = estimator["train"], train
