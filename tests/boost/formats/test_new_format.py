"""A format needs only its three functions and an entry in the table."""

import io
import json

import numpy as np
import pytest

import gradwood as gw
from gradwood.boost.formats.base import ModelFormat
from gradwood.boost.formats.table import FORMATS, decode_model
from gradwood.boost.model.linear import LinearModel
from gradwood.boost.model.model import BoostedModel, FeatureInfo

X = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)


def write(model, emit):
    if not isinstance(model.body, LinearModel):
        raise gw.GradwoodError("The toy format holds only linear models.")
    emit(b"toy " + json.dumps([model.base_score.tolist(), model.body.weights.tolist()]).encode())


def read(content):
    score, weights = map(np.float32, json.loads(content[4:]))
    features = FeatureInfo(len(weights) - 1)
    return BoostedModel(LinearModel(weights, 1), features=features, base_score=score)


@pytest.fixture(autouse=True)
def toy_format(monkeypatch):
    entry = ModelFormat(".toy", lambda head: head.startswith(b"toy "), read, write, is_text=True)
    monkeypatch.setitem(FORMATS, "toy", entry)


def trained(booster):
    learner = gw.Learner({"booster": booster})
    learner.train(gw.DMatrix(X, X[:, 0] + 1), 3)
    return learner


def test_it_is_chosen_by_suffix_or_name_and_recognised_by_content(tmp_path):
    learner, loaded, stream = trained("gblinear"), gw.Learner(), io.StringIO()
    learner.save_model(tmp_path / "model.toy")
    learner.save_model(stream, "toy")
    loaded.load_model((tmp_path / "model.toy").rename(tmp_path / "renamed.json"))

    assert stream.getvalue().encode() == (tmp_path / "renamed.json").read_bytes()
    assert stream.getvalue().startswith("toy ")
    np.testing.assert_array_equal(loaded.inplace_predict(X), learner.inplace_predict(X))


def test_a_model_that_it_cannot_hold_is_refused_and_nothing_is_written(tmp_path):
    with pytest.raises(gw.GradwoodError, match="only linear"):
        trained("gbtree").save_model(tmp_path / "model.toy")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("bug", [TypeError, AttributeError])
def test_a_bug_in_a_reader_is_not_reported_as_damage(bug, monkeypatch):
    def broken(*_):
        raise bug

    learner = trained("gbtree")
    content, config = learner.save_raw(), learner.save_config()
    monkeypatch.setattr("gradwood.boost.formats.xgboost.fields.Fields.child", broken)
    with pytest.raises(bug):
        decode_model(content)
    with pytest.raises(bug):
        learner.load_config(config)
