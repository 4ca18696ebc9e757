"""MLflowLogger, against a local database."""

import os

import pytest

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
mlflow = pytest.importorskip("mlflow")

from nets.kit import make_batches, make_net, make_trainer, on  # noqa: E402

import gradwood as gw  # noqa: E402


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow') / 'runs.db'}"


def test_a_resumed_run_continues_its_record(uri, tmp_path, monkeypatch):
    def trained(*callbacks, resume=None):
        logger = gw.loop.MLflowLogger("nets", 1, run_name="first", tracking_uri=uri)
        trainer = make_trainer(make_net(), logger, gw.loop.Checkpoint(tmp_path), *callbacks)
        trainer.train(3, make_batches(4, 4), resume=resume)
        return trainer

    monkeypatch.chdir(tmp_path)
    client = mlflow.MlflowClient(uri)
    with pytest.raises(ZeroDivisionError):
        trained(on("epoch_begin", lambda context: 1 / (context.epoch - 2) and None))
    experiments = [client.get_experiment_by_name("nets").experiment_id]
    assert [run.info.status for run in client.search_runs(experiments)] == ["FAILED"]
    losses = trained(resume=tmp_path).metrics.losses
    (run,) = client.search_runs(experiments)
    assert (run.info.status, run.info.run_name) == ("FINISHED", "first")
    logged = client.get_metric_history(run.info.run_id, "loss")
    assert sorted((it.step, it.value) for it in logged) == list(zip((2, 4, 6), losses, strict=True))


def test_it_logs_to_the_active_run_and_leaves_it_open(uri, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with mlflow.start_run() as active:
        result = make_trainer(make_net(), gw.loop.MLflowLogger()).train(1, make_batches(4))
        run = mlflow.get_run(active.info.run_id)
    assert (run.info.status, run.data.metrics["loss"]) == ("RUNNING", result.final_loss)
