import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwood as gw
from gradwood.boost.formats.table import decode_model
from gradwood.boost.learner import model_of
from gradwood.boost.model.tree_ensemble import mean_ensemble
from gradwood.boost.predictor import Predictor

X = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
DATA = gw.DMatrix(X, X[:, 0] * X[:, 1] > 0)


def trained(**params):
    learner = gw.Learner({"objective": "binary:logistic", **params})
    learner.train(DATA, 4)
    return learner


@pytest.mark.parametrize("booster", ["gbtree", "dart", "gblinear"])
def test_it_keeps_its_answers_on_any_thread_while_the_model_trains_on(booster):
    learner = trained(booster=booster, **({"rate_drop": 0.5} if booster == "dart" else {}))
    margins = learner.predict(DATA, gw.PredictionType.MARGIN, strict_shape=True)
    predictor = Predictor(model_of(learner))

    with ThreadPoolExecutor(3) as pool:
        learner.train(DATA, 2)
        answers = pool.map(predictor.margins, [X] * 6)
        learner.train(DATA, 2)
        for answer in answers:
            assert_array_equal(answer, margins)
    assert_allclose(predictor.outputs(X), 1 / (1 + np.exp(-margins)), rtol=1e-5)
    assert_allclose(predictor.contributions(X).sum(axis=-1), margins, atol=1e-5)


def test_a_mean_ensemble_gives_the_mean_of_the_margins():
    models = [model_of(trained(seed=seed, subsample=0.5, rate_drop=0.5)) for seed in range(3)]
    mean = replace(models[0], body=mean_ensemble([model.body for model in models]))

    expected = np.mean([Predictor(model).margins(X) for model in models], axis=0)
    assert_allclose(Predictor(mean).margins(X), expected, atol=1e-6)
    assert mean.n_rounds == 4


def test_an_objective_that_contradicts_the_outputs_is_refused():
    learner = trained(objective="reg:quantileerror", quantile_alpha=[0.25, 0.75])
    model = decode_model(learner.save_raw())
    assert Predictor(model).objective.quantiles == (0.25, 0.75)

    model.objective_state["quantile_loss_param"]["quantile_alpha"] = "[0.1,0.5,0.9]"
    with pytest.raises(gw.GradwoodError, match="needs 3 output"):
        Predictor(model)


def test_reading_and_predicting_import_no_training_code():
    script = """
import sys
import numpy as np
from gradwood.boost.formats.table import decode_model
from gradwood.boost.predictor import Predictor
Predictor(decode_model(sys.stdin.buffer.read())).outputs(np.zeros((2, 4), np.float32))
print(*sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], input=trained().save_raw())

    training = ("boost.learner", "boost.engine", "boost.data", "trees.grow", "loop", "debug")
    prefixes = tuple(f"gradwood.{name}" for name in training)
    assert "gradwood.boost.predictor" in (modules := output.decode().split())
    assert [name for name in modules if name.startswith(prefixes)] == []
