"""`import xgboost` giving gradwood. The alias changes a whole process, so each test starts one."""

import json
import os
import pickle
import subprocess
import sys
from textwrap import dedent

import numpy as np
import pandas as pd
import pytest

from gradwood import xgb
from gradwood.boost.formats.xgboost import ubjson

X = np.random.default_rng(0).normal(size=(90, 3))
Y = np.digitize(X[:, 0], [-0.5, 0.5])


def python(folder, *arguments, script=""):
    (folder / "script.py").write_text(dedent(script))
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def under_the_alias(folder, script):
    done = python(folder, "-m", "gradwood.xgb", "script.py", script=script)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_pickles_cross_in_both_directions(tmp_path, xgboost):
    frame = pd.DataFrame({"x": X[:, 0], "c": pd.Categorical(np.array(list("cab"))[Y])})
    stopping = {"early_stopping_rounds": 2, "eval_metric": "mae", "enable_categorical": True}
    theirs = [
        xgboost.XGBClassifier(n_estimators=3, max_depth=2).fit(X, Y),
        xgboost.XGBRegressor(**stopping).fit(frame, Y, eval_set=[(frame, Y[::-1])], verbose=False),
        xgboost.train({"eta": 0.125, "objective": "count:poisson"}, xgboost.DMatrix(X, Y), 3),
        xgboost.XGBRanker(max_depth=1),
    ]
    (tmp_path / "theirs").write_bytes(pickle.dumps([X, Y, frame, *theirs]))
    under_the_alias(
        tmp_path,
        """
        import pickle, sys
        from sklearn.base import clone

        X, Y, frame, classifier, regressor, booster, unfitted = pickle.load(open("theirs", "rb"))
        assert type(classifier).__module__ == "xgboost.sklearn"
        assert booster.learner.parameters["eta"] == 0.125 and clone(unfitted).max_depth == 1
        answers = [classifier.predict_proba(X), classifier.predict(X), regressor.predict(frame)]
        refitted = clone(classifier).fit(X, Y), classifier.fit(X, Y > 0)
        kept = [[*answers, booster.inplace_predict(X)], refitted[0], booster]
        for protocol in 2, 4:
            pickle.dump(kept, open(f"ours{protocol}", "wb"), protocol)
        pickle.dump(type(regressor), open("class", "wb"))
        assert "xgboost.libpath" not in sys.modules
        """,
    )
    expected = [theirs[0].predict_proba(X), theirs[0].predict(X), theirs[1].predict(frame)]
    for protocol in 2, 4:
        answers, estimator, booster = pickle.loads((tmp_path / f"ours{protocol}").read_bytes())
        for ours, answer in zip(answers, [*expected, theirs[2].inplace_predict(X)], strict=True):
            np.testing.assert_allclose(ours, answer, atol=1e-6)
        assert (type(estimator), type(booster)) == (xgb.XGBClassifier, xgb.Booster)
        assert estimator.score(X, Y) > 0.9
    assert pickle.loads((tmp_path / "class").read_bytes()) is xgb.XGBRegressor
    assert xgb.XGBRegressor.__module__ == "gradwood.xgb.sklearn"


@pytest.mark.slow
def test_an_estimator_from_xgboosts_pickle_trains_on_with_its_callbacks(tmp_path, xgboost):
    hooks = xgboost.callback
    callbacks = [
        hooks.LearningRateScheduler(np.array([0.5, 0.25, 0.125]).item),
        hooks.EvaluationMonitor(period=2),
        hooks.TrainingCheckPoint(tmp_path / "saved", "step", interval=2),
    ]
    (tmp_path / "saved").mkdir()
    theirs = xgboost.XGBRegressor(n_estimators=3, max_depth=1, callbacks=callbacks).fit(X, Y)
    saved = list((tmp_path / "saved").iterdir())
    saved[0].unlink()
    # As XGBoost 1 stored what it had chosen for tree_method="auto".
    state = theirs.get_booster().__getstate__()
    snapshot = ubjson.loads(bytes(state["handle"]))
    snapshot["Config"]["version"] = [1, 7, 6]
    snapshot["Config"]["learner"]["gradient_booster"]["gbtree_train_param"]["tree_method"] = "exact"
    state["handle"] = json.dumps(snapshot, default=np.ndarray.tolist).encode()
    (tmp_path / "theirs").write_bytes(pickle.dumps([X, Y, theirs, state]))
    printed = under_the_alias(
        tmp_path,
        """
        import pickle, numpy, xgboost

        X, Y, model, state = pickle.load(open("theirs", "rb"))
        expected = model.predict(X)
        numpy.testing.assert_allclose(model.fit(X, Y).predict(X), expected, atol=1e-6)
        (old := xgboost.Booster()).__setstate__(state)
        longer = xgboost.XGBRegressor(n_estimators=2).fit(X, Y, xgb_model=old)
        print(longer.get_booster().num_boosted_rounds())
        """,
    )
    assert (printed, list((tmp_path / "saved").iterdir())) == ("5\n", saved)


def test_a_pickle_from_under_the_alias_keeps_opening():
    stored = b"cgradwood.xgb._alias.pickles\nnew_estimator\n(VXGBRanker\ntR}Vmax_depth\nI3\nsb."
    estimator = pickle.loads(stored)
    assert (type(estimator), estimator.max_depth) == (xgb.XGBRanker, 3)


@pytest.mark.slow
def test_every_kind_of_child_process_gets_the_alias(tmp_path):
    script = """
        import multiprocessing, subprocess, sys
        from joblib import Parallel, delayed
        from gradwood import xgb

        def origin():
            from xgboost.core import Booster
            return Booster.__module__

        if __name__ == "__main__":
            Parallel(2)(delayed(abs)(i) for i in range(4))  # its workers stay for the next call
            xgb.install()
            xgb.install()
            jobs = [delayed(lambda model: f"{type(model).__module__}")(xgb.XGBRegressor())]
            print(*Parallel(2)(jobs), *Parallel(2)([delayed(origin)()]))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(origin), flush=True)
            code = "import xgboost; print(xgboost.Booster.__module__)"
            subprocess.run([sys.executable, "-c", code])
        """
    done = python(tmp_path, "-W", "error::UserWarning", "script.py", script=script)
    assert done.stdout.split() == ["xgboost.sklearn", *["gradwood.xgb.core"] * 3], done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"]])
def test_a_program_runs_as_python_would_run_it(tmp_path, program):
    script = """
        import os, sys, xgboost.callback
        from xgboost import *
        print(__name__, os.path.basename(sys.argv[0]), sys.argv[1:], os.getcwd() in sys.path)
        os.chdir(os.path.dirname(__file__))
        sys.exit(3 if "gradwood" in build_info() else 0)
        """
    done = python(tmp_path, "-m", "gradwood.xgb", *program, "-m", "-h", script=script)
    assert (done.returncode, done.stdout) == (3, "__main__ script.py ['-m', '-h'] True\n")


@pytest.mark.slow
def test_it_needs_neither_xgboost_nor_scikit_learn(tmp_path):
    script = """
        import sys
        sys.modules["sklearn"] = sys.modules["xgboost"] = None
        import gradwood.xgb
        gradwood.xgb.install()
        from xgboost import *
        print(train({"eta": 1, "lambda": 0}, data := DMatrix([[0], [1]], [2, 4]), 1).predict(data))
        """
    done = python(tmp_path, "script.py", script=script)
    assert done.stdout == "[2. 4.]\n", done.stderr


def test_installing_after_xgboost_is_an_error_and_changes_nothing(xgboost):
    before = sys.path[:], os.environ.get("PYTHONPATH")
    with pytest.raises(ValueError, match="XGBoost itself has already been imported"):
        xgb.install()
    assert (sys.path, os.environ.get("PYTHONPATH")) == before
    assert sys.modules["xgboost"] is xgboost


@pytest.mark.parametrize(
    ("arguments", "words"), [([], "usage"), (["-m"], "usage"), (["nowhere"], "-m nowhere")]
)
def test_a_wrong_command_line(arguments, words):
    from gradwood.xgb.__main__ import main

    with pytest.raises(SystemExit, match=words):
        main(arguments)
