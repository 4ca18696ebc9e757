"""Models in MLflow. Each is a .gw file that `mlflow.pyfunc` can load too, with no pickle."""

import tempfile
from pathlib import Path
from typing import Any

from gradwood import __version__
from gradwood.auto.model.model import Model, contents_of, load
from gradwood.runtime.errors import GradwoodError, import_extra

__all__ = ["load_model", "log_model"]

_TYPES = {str: "string", bool: "boolean", int: "long", float: "double"}


def log_model(model: Model, name: str = "model", **options: Any) -> Any:
    """Log a model to the active run, and return MLflow's `ModelInfo`.

    The options are those of `mlflow.pyfunc.log_model`, such as `registered_model_name`.
    """
    mlflow = import_extra("mlflow", "mlflow", "Logging to MLflow")
    if not isinstance(model, Model):
        raise GradwoodError(
            f"log_model takes what gradwood.fit returns, not a {type(model).__name__}."
        )
    extra = "" if contents_of(model).blend.kind == "trees" else "[torch]"
    if not (options.get("conda_env") or options.get("pip_requirements")):
        more = options.pop("extra_pip_requirements", None) or []
        more = [f"-r {more}"] if isinstance(more, str) else more  # a file of them
        options["pip_requirements"] = [f"gradwood{extra}=={__version__}", "pandas", *more]
    options.setdefault("signature", _signature(model))
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.gw"))
        return mlflow.pyfunc.log_model(
            name=name, loader_module=__name__, data_path=str(path), **options
        )


def load_model(model_uri: str) -> Model:
    """Return the model that `log_model` stored at a URI such as "models:/churn/3"."""
    mlflow = import_extra("mlflow", "mlflow", "Loading from MLflow")
    with tempfile.TemporaryDirectory() as folder:
        local = Path(mlflow.artifacts.download_artifacts(model_uri, dst_path=folder))
        if not (path := local / "data" / "model.gw").is_file():
            raise GradwoodError(
                f"{model_uri} is not a model that gradwood.mlflow.log_model stored."
            )
        return load(path)


def _signature(model: Model) -> Any:
    """Columns take any type, as the model's do. MLflow would refuse integers for a `double`."""
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
    from mlflow.types.schema import AnyType

    inputs = Schema([ColSpec(AnyType(), it.name) for it in contents_of(model).encoding.inputs])
    outputs = Schema([ColSpec(_TYPES[type(model.classes[0])] if model.classes else "double")])
    return ModelSignature(inputs, outputs, ParamSchema([ParamSpec("table", "boolean", False)]))


class _PythonModel:
    def __init__(self, model: Model) -> None:
        self._model = model

    def get_raw_model(self) -> Model:
        return self._model

    def predict(self, table: Any, params: dict[str, Any] | None = None) -> Any:
        """Return `predict`'s array or, with the parameter `table`, all of `predict_table`."""
        if (params or {}).get("table"):
            return self._model.predict_table(table).to_pandas()
        return self._model.predict(table)


def _load_pyfunc(path: str) -> _PythonModel:
    """MLflow calls this by name."""
    return _PythonModel(load(path))
