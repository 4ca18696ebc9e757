"""The names, arguments and defaults are XGBoost's."""

import inspect
import subprocess
import sys
import threading
from operator import attrgetter

import numpy as np
import pytest

from gradwood import xgb

CALLBACKS = ["EarlyStopping", "EvaluationMonitor", "LearningRateScheduler", "TrainingCheckPoint"]
OUR_OWN = {"install"}
NAMES = [
    *(name for name in xgb.__all__ if callable(getattr(xgb, name)) and name not in OUR_OWN),
    *(f"callback.{name}" for name in CALLBACKS),
    "interpret.shap_values",
]
# They hand pointers to XGBoost's C library.
C_PLUMBING = {"get_callbacks", "proxy", "reraise"}


def arguments(function):
    return [
        (each.name, each.kind, "a function" if callable(each.default) else repr(each.default))
        for each in inspect.signature(function).parameters.values()
    ]


@pytest.mark.parametrize("name", NAMES)
def test_signatures_are_xgboosts(name, xgboost34):
    ours, theirs = attrgetter(name)(xgb), attrgetter(name)(xgboost34)

    assert arguments(ours) == arguments(theirs)
    members = dir(theirs) if inspect.isclass(theirs) else ()
    for member in {each for each in members if not each.startswith("_")} - C_PLUMBING:
        if member == "classes_":  # here it is set by fit
            continue
        assert hasattr(ours, member), member
        if inspect.isfunction(getattr(theirs, member)) and member != "set_info":
            assert arguments(getattr(ours, member)) == arguments(getattr(theirs, member)), member


def test_keyword_arguments_may_still_come_by_position(capsys):
    data = xgb.DMatrix(np.eye(3), [1, 2, 3])
    with pytest.warns(FutureWarning, match="`evals`"):
        xgb.train({}, data, 1, [(data, "train")])

    assert capsys.readouterr().out.startswith("[0]\ttrain-rmse:")
    with pytest.warns(FutureWarning), pytest.raises(TypeError, match="evals"):
        xgb.train({}, data, 1, [], evals=[])


def test_heavy_libraries_load_on_first_use_and_name_their_extra():
    script = """
import sys
from gradwood import xgb
assert not {"sklearn", "pandas", "scipy.sparse", "matplotlib", "torch"} & set(sys.modules)
sys.modules["sklearn"] = sys.modules["torch"] = None
import gradwood, inspect
for module in gradwood, xgb:
    inspect.getmembers(module)  # as help does
print("listed")
xgb.XGBClassifier
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert done.stdout == "listed\n"
    assert 'pip install ".[sklearn]"' in done.stderr.splitlines()[-1]


def test_settings_nest_and_belong_to_their_thread():
    seen = []
    with xgb.config_context(verbosity=3, nthread=1):
        with xgb.config_context(verbosity=None, nthread=2):
            assert xgb.get_config().items() >= {"verbosity": 3, "nthread": 2}.items()
        assert xgb.Booster().learner.context.threads == 1
        assert xgb.Booster({"n_jobs": 3}).learner.context.threads == 3
        other = threading.Thread(target=lambda: xgb.set_config(verbosity=0) or seen.append(1))
        other.start()
        other.join()
        assert seen and xgb.get_config()["verbosity"] == 3
    assert xgb.get_config()["verbosity"] == 1


@pytest.mark.parametrize(
    ("setting", "message"),
    [({"verbosty": 0}, "'verbosity'"), ({"verbosity": 4}, "0, 1"), ({"use_rmm": "a"}, "True")],
)
def test_bad_settings_are_refused(setting, message):
    with pytest.raises(xgb.core.XGBoostError, match=message):
        xgb.set_config(**setting)


def test_an_unknown_parameter_warns_once_unless_silenced(recwarn):
    data = xgb.DMatrix(np.eye(3), [1, 2, 3])
    xgb.train({"max_dept": 2}, data, 3)
    with xgb.config_context(verbosity=0):
        xgb.train({"max_dept": 2}, data, 3)

    assert ["Did you mean 'max_depth'?" in str(each.message) for each in recwarn] == [True]
