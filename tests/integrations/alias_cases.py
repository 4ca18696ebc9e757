"""Run by test_alias_tools.py, where `xgboost` is gradwood."""

import json
import os
import pickle
import re
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import xgboost
from numpy.testing import assert_allclose

import gradwood.xgb

assert xgboost.Booster is gradwood.xgb.Booster

X = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
Y = X[:, 0] * X[:, 1] + X[:, 2]
CLASSES = np.digitize(Y, [-0.5, 0.5])
SMALL = {"n_estimators": 10, "max_depth": 3, "n_jobs": 1}


def fitted():
    """Each estimator, and its own predictions."""
    regressor = xgboost.XGBRegressor(**SMALL).fit(X, Y)
    classifiers = [xgboost.XGBClassifier(**SMALL).fit(X, y) for y in (CLASSES // 2, CLASSES)]
    return [(regressor, regressor.predict(X)), *((m, m.predict_proba(X)) for m in classifiers)]


def test_shap():
    shap = pytest.importorskip("shap")
    for model, _ in fitted():
        explanation = shap.TreeExplainer(model)(X)
        total = explanation.values.sum(axis=1) + explanation.base_values
        assert_allclose(total, model.predict(X, output_margin=True), atol=1e-5)


def test_shap_with_background_data():
    """shap then walks the trees with its own code, so it is also an oracle for ours."""
    shap = pytest.importorskip("shap")
    model = xgboost.XGBRegressor(**SMALL, enable_categorical=False).fit(X, Y)
    theirs = shap.Explainer(model, X[:50])(X[50:])
    values, bias = xgboost.interpret.shap_values(model, X[50:], X_background=X[:50])

    assert_allclose(theirs.values.sum(1) + theirs.base_values, model.predict(X[50:]), atol=1e-5)
    assert_allclose(values, theirs.values, atol=1e-5)
    assert_allclose(bias, theirs.base_values, atol=1e-5)


def test_optuna():
    optuna, integration = map(pytest.importorskip, ["optuna", "optuna_integration"])
    data, boosters = xgboost.DMatrix(X, Y), []

    def objective(trial):
        prune = integration.XGBoostPruningCallback(trial, "train-rmse")
        options = {"evals": [(data, "train")], "verbose_eval": False, "callbacks": [prune]}
        boosters.append(xgboost.train({"eta": [0.5, 0.001][trial.number]}, data, 10, **options))
        return np.sqrt(np.mean((boosters[-1].predict(data) - Y) ** 2))

    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
    study.optimize(objective, n_trials=2)

    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED"]
    assert study.trials[0].intermediate_values[9] == pytest.approx(study.best_value, rel=1e-5)


def test_treelite():
    treelite = pytest.importorskip("treelite")
    for model, expected in fitted():
        theirs = treelite.gtil.predict(treelite.frontend.from_xgboost(model.get_booster()), X)[:, 0]
        assert_allclose(theirs, expected.reshape(len(X), -1)[:, -theirs.shape[1] :], atol=1e-5)


def test_flaml(tmp_path):
    search = pytest.importorskip("flaml").AutoML()
    search.fit(X, Y, task="regression", estimator_list=["xgboost"], max_iter=3, n_jobs=1, verbose=0)
    (tmp_path / "search").write_bytes(pickle.dumps(search))

    assert isinstance(search.model.estimator.get_booster(), gradwood.xgb.Booster)
    assert_allclose(search.predict(X), search.model.estimator.predict(X))
    assert search.best_loss < 1
    code = "import pickle; print(pickle.load(open('search', 'rb')).model.estimator_class)"
    path = os.environ["PYTHONPATH"].partition(os.pathsep)[2]  # without the alias
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": path}, "text": True}
    assert "gradwood.xgb" in subprocess.check_output([sys.executable, "-c", code], **options)


def run_onnx(graph):
    session = pytest.importorskip("onnxruntime").InferenceSession(graph.SerializeToString())
    return session.run(None, {"x": X})[-1].squeeze()


def test_onnxmltools():
    onnxmltools = pytest.importorskip("onnxmltools")
    inputs = [("x", onnxmltools.convert.common.data_types.FloatTensorType([None, 4]))]
    for model, expected in fitted():
        graph = onnxmltools.convert_xgboost(model, initial_types=inputs)
        assert_allclose(run_onnx(graph), expected, atol=1e-5)


def test_skl2onnx():
    skl2onnx, _ = map(pytest.importorskip, ["skl2onnx", "onnxmltools"])
    from onnxmltools.convert.xgboost.operator_converters.XGBoost import convert_xgboost
    from skl2onnx.common.data_types import FloatTensorType
    from skl2onnx.common.shape_calculator import calculate_linear_classifier_output_shapes as shapes
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline

    options = {"nocl": [True, False], "zipmap": [True, False]}
    skl2onnx.update_registered_converter(
        xgboost.XGBClassifier, "XGBoostXGBClassifier", shapes, convert_xgboost, options=options
    )
    pipeline = make_pipeline(SimpleImputer(), xgboost.XGBClassifier(**SMALL)).fit(X, CLASSES)
    graph = skl2onnx.convert_sklearn(
        pipeline,
        initial_types=[("x", FloatTensorType([None, 4]))],
        target_opset={"": 15, "ai.onnx.ml": 2},
        options={"zipmap": False},
    )
    assert_allclose(run_onnx(graph), pipeline.predict_proba(X), atol=1e-5)


def test_skforecast():
    recursive = pytest.importorskip("skforecast.recursive")
    shop = np.random.default_rng(0).integers(6, size=203)
    exog = pd.DataFrame({"shop": pd.Categorical(np.array(list("abcdef"))[shop])})
    sales = pd.Series(np.array([5.0, 0, 9, 1, 7, 3])[shop])
    forecaster = recursive.ForecasterRecursive(xgboost.XGBRegressor(n_estimators=40), lags=1)
    forecaster.fit(sales[:200], exog=exog[:200])
    forecast = forecaster.predict(3, exog=exog[200:])

    assert forecaster.estimator.get_booster().feature_types == ["q", "c"]
    own = forecaster.estimator.predict(forecaster.create_predict_X(3, exog=exog[200:]).to_numpy())
    assert_allclose(forecast, own, atol=1e-6)
    assert_allclose(forecast, sales[200:], atol=0.01)


def test_mlflow_logs_and_serves(tmp_path):
    mlflow = pytest.importorskip("mlflow")
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/runs.db")
    mlflow.xgboost.autolog(log_datasets=False)
    try:
        with mlflow.start_run() as run:
            model = xgboost.XGBRegressor(**SMALL).fit(X, Y, eval_set=[(X, Y)], verbose=False)
    finally:
        mlflow.xgboost.autolog(disable=True)
    logged, expected = mlflow.get_run(run.info.run_id).data, model.predict(X)

    assert logged.params["max_depth"] == "3"
    error = np.sqrt(np.mean((expected - Y) ** 2))
    assert logged.metrics["validation_0-rmse"] == pytest.approx(error, rel=1e-5)
    folder = mlflow.artifacts.download_artifacts(f"runs:/{run.info.run_id}/model")
    assert isinstance(mlflow.xgboost.load_model(folder), gradwood.xgb.XGBRegressor)

    serve = ["mlflow", "models", "serve", "-m", folder, "--env-manager=local", "--port=5000"]
    server = psutil.Popen([sys.executable, "-m", *serve])
    body, headers = json.dumps({"inputs": X.tolist()}), {"Content-Type": "application/json"}
    request = urllib.request.Request("http://127.0.0.1:5000/invocations", body.encode(), headers)
    direct, answer = urllib.request.build_opener(urllib.request.ProxyHandler({})), None
    try:
        while answer is None and server.poll() is None:
            time.sleep(0.2)
            try:
                answer = json.load(direct.open(request))
            except OSError as refusal:
                assert isinstance(refusal.reason, ConnectionRefusedError)  # it is still starting
        processes = [server, *server.children(recursive=True)]
        libraries = [each.path for process in processes for each in process.memory_maps()]
    finally:
        for process in [*server.children(recursive=True), server]:
            process.kill()
    assert_allclose(answer["predictions"], expected, atol=1e-6)
    assert not [path for path in libraries if "libxgboost" in path]


def test_the_guides_examples(tmp_path, monkeypatch):
    for name in "shap", "optuna_integration":
        pytest.importorskip(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    page, names = Path(__file__).parents[2] / "docs" / "guide" / "from-xgboost.md", {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(example, names)
    assert names["explanation"].shape == names["X_valid"].shape
