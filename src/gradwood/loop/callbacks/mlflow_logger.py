"""A run's scores in MLflow."""

import time
from typing import Any

from gradwood.loop.callback import CallbackContext
from gradwood.loop.callbacks.logger import FileLogger
from gradwood.runtime.errors import import_extra


class MLflowLogger(FileLogger):
    """Log each line's scores and rate, against the number of steps done.

    Within `mlflow.start_run()`, and given no arguments that name another, it logs to that run.
    Otherwise it starts one, which a further call or a resumed run continues.
    """

    def __init__(
        self,
        experiment: str | None = None,
        log_interval: int | None = None,
        *,
        run_name: str | None = None,
        tracking_uri: str | None = None,
    ) -> None:
        super().__init__(log_interval)
        _mlflow()
        self.experiment = experiment
        self.run_name = run_name
        self.tracking_uri = tracking_uri
        self._client: Any = None
        self._ends_run = self._finished = False
        self._reset()

    def _reset(self) -> None:
        self.run_id: str | None = None

    def on_train_begin(self, context: CallbackContext) -> None:
        super().on_train_begin(context)
        self._finished = False

    def write(self, context: CallbackContext, steps: int, scores: dict[str, float]) -> None:
        if self._client is None:
            self._open()
        now, metric = time.time_ns() // 10**6, _mlflow().entities.Metric
        scalars = {"lr": context.lr, **scores}
        # Built-in metrics such as "error@0.7" have a sign that MLflow refuses.
        batch = [metric(k.replace("@", "_at_"), v, now, steps) for k, v in scalars.items()]
        self._client.log_batch(self.run_id, batch)

    def _open(self) -> None:
        mlflow = _mlflow()
        client, active = mlflow.MlflowClient(self.tracking_uri), mlflow.active_run()
        if active and not (self.experiment or self.run_name or self.tracking_uri):
            self.run_id, self._client, self._ends_run = active.info.run_id, client, False
            return
        if self.run_id is None or (self._run is not None and self._run.is_fork):
            name = self.experiment or "Default"
            known = client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else client.create_experiment(name)
            self.run_id = client.create_run(experiment, run_name=self.run_name).info.run_id
        else:
            client.update_run(self.run_id, "RUNNING")
        self._client, self._ends_run = client, True

    def on_train_end(self, context: CallbackContext) -> None:
        super().on_train_end(context)
        self._finished = True

    def close(self) -> None:
        unfinished = "KILLED" if self._run is not None and self._run.interrupted else "FAILED"
        super().close()
        client, self._client = self._client, None
        if client is not None and self._ends_run:
            client.set_terminated(self.run_id, "FINISHED" if self._finished else unfinished)

    def state_dict(self) -> dict[str, Any]:
        if self._client is None and self.run_id is None:
            self._open()  # or a resume from before the first line would start a second run
        return {"run_id": self.run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.run_id = state["run_id"]


def _mlflow() -> Any:
    return import_extra("mlflow", "mlflow", "MLflowLogger")
