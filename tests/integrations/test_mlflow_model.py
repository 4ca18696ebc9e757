"""`gradwood.mlflow`, against a local store."""

from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import gradwood as gw


@pytest.mark.parametrize("target", ["species", "body_mass_g"])
def test_a_logged_model_loads_both_ways(target, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    table = pd.read_csv(Path(__file__).parents[2] / "examples" / "penguins.csv")
    model, rows = gw.fit(table, target, set={"rounds": 10}), table.drop(columns=target)
    monkeypatch.chdir(tmp_path)
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/runs.db")
    mlflow.set_experiment("penguins")
    with mlflow.start_run():
        info = gw.mlflow.log_model(model, registered_model_name="penguins")
    assert info.signature.inputs.input_names() == list(rows)
    assert_array_equal(
        gw.mlflow.load_model("models:/penguins/1").predict(rows), model.predict(rows)
    )
    generic = mlflow.pyfunc.load_model(info.model_uri)
    assert_array_equal(generic.predict(rows), model.predict(rows))
    assert generic.predict(rows, {"table": True}).equals(model.predict_table(rows).to_pandas())
    assert not list(tmp_path.rglob("*.pkl"))
