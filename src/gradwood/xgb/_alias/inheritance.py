"""How child processes get the alias: a stand-in for `xgboost` comes first on their import path."""

import multiprocessing
import os
import sys
import warnings
from importlib import import_module
from pathlib import Path

STAND_IN = Path(__file__).with_name("path") / "xgboost.py"
_FOLDER = str(STAND_IN.parent)


def hand_down() -> None:
    """Give the alias to every process that starts from now on."""
    if _FOLDER not in sys.path:
        _retire_children()
    sys.path[:] = dict.fromkeys([_FOLDER, *sys.path])
    others = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([_FOLDER, *others]))


def take_up() -> None:
    """Install the alias if it was handed down, though nothing here has imported `xgboost` yet."""
    if _FOLDER in sys.path:
        import_module(STAND_IN.stem)


def _retire_children() -> None:
    """Those that are running would import XGBoost itself, and joblib keeps idle ones for reuse."""
    loky = sys.modules.get("joblib.externals.loky")
    if loky and any("Loky" in child.name for child in multiprocessing.active_children()):
        loky.get_reusable_executor(reuse=True).shutdown()
    if count := len(multiprocessing.active_children()):
        warnings.warn(
            f"{count} child process(es) started before gradwood.xgb.install(), so `import xgboost` "
            "does not give gradwood there. Call it before starting them.",
            stacklevel=4,
        )
