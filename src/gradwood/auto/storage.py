"""What a model consists of, and the files that hold it. docs/formats.md describes the manifest."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy

from gradwood import __version__
from gradwood.auto.boosting import Trees
from gradwood.auto.derived import Derived
from gradwood.auto.intervals import Residuals
from gradwood.auto.messages import note
from gradwood.auto.reading import Encoding
from gradwood.auto.scores import finite, number, scores_from_json, scores_to_json
from gradwood.auto.tasks import TASKS
from gradwood.report import Score
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath, read_container, write_container
from gradwood.tables import Label, Schema

FORMAT = "gradwood model"
VERSION = 1
_TREES_FILE, _DERIVED_FILE = "trees.ubj", "derived.safetensors"
_DAMAGE = (
    AttributeError,
    LookupError,
    OverflowError,
    TypeError,
    ValueError,
    safetensors.SafetensorError,
)


@dataclass(frozen=True)
class Training:
    """How training went. It holds no row, path, clock or thread count."""

    rows: int
    held_out_rows: int
    validation: str
    scores: list[Score]
    constant: list[float]
    left_out: dict[str, str]
    warnings: list[str]


@dataclass(frozen=True)
class Contents:
    encoding: Encoding
    trees: Trees
    training: Training | None  # None for a model that came from XGBoost
    residuals: Residuals | None = None  # for regression


def save(contents: Contents, path: StrPath) -> None:
    encoding, trees, training = contents.encoding, contents.trees, contents.training
    member = {
        "kind": "trees",
        "file": _TREES_FILE,
        "derived": _DERIVED_FILE if trees.derived.sources else None,
        "weight": 1.0,
        "parameters": trees.parameters,
        "curves": {name: [finite(y) for y in curve] for name, curve in trees.curves.items()},
    }
    manifest = {
        "written_by": __version__,
        **encoding_to_json(encoding),
        "members": [member],
        "training": training and {**vars(training), "scores": scores_to_json(training.scores)},
        "residuals": contents.residuals and contents.residuals.to_json(),
    }
    files = {_TREES_FILE: trees.to_bytes()}
    if trees.derived.sources:
        files[_DERIVED_FILE] = safetensors.numpy.save(trees.derived.to_arrays())
    write_container(path, FORMAT, VERSION, manifest, files)


def encoding_to_json(encoding: Encoding) -> dict[str, Any]:
    return {
        "target": encoding.label.to_json(),
        "roles": {"weight": encoding.weight, "query": encoding.query},
        "schema": encoding.schema.to_json(),
    }


def load(path: StrPath, threads: int | None) -> Contents:
    """Read a .gw file or, if it starts as XGBoost's do, one of those."""
    name = os.fspath(path)
    if not Path(path).is_file():
        raise GradwoodError(f"There is no model file {name}. Check the path.")
    with open(path, "rb") as stream:
        start = stream.read(2)
    if start != b"PK" and (start.startswith(b"{") or not name.endswith(".gw")):
        return _from_xgboost(Trees.from_bytes(Path(path).read_bytes(), name, threads), name)
    manifest, members = read_container(path, FORMAT, VERSION)
    try:
        return _from_manifest(manifest, members, threads)
    except _DAMAGE as error:
        cause = error if isinstance(error, GradwoodError) else f"{error!r}."
        raise GradwoodError(f"{name} is damaged: {cause} Copy it again, or train anew.") from error


def _from_manifest(
    manifest: Mapping[str, Any], members: Mapping[str, bytes], threads: int | None
) -> Contents:
    (member,) = manifest["members"]
    if member["kind"] != "trees" or member["weight"] != 1:
        raise GradwoodError(f"a version {VERSION} file holds one forest.")
    trees = Trees.from_bytes(members[member["file"]], member["file"], threads)
    trees.parameters = dict(member["parameters"])
    trees.curves = {name: [number(y) for y in curve] for name, curve in member["curves"].items()}
    label, schema = Label.from_json(manifest["target"]), Schema.from_json(manifest["schema"])
    if member["derived"] is not None:
        arrays = safetensors.numpy.load(members[member["derived"]])
        trees.derived = Derived.from_arrays(arrays, len(schema.features))
    weight, query = (manifest["roles"][role] for role in ("weight", "query"))
    n_outputs = {"binary": len(label.classes) - 1, "multiclass": len(label.classes)}
    if (
        label.task not in TASKS
        or len(schema.features) != trees.n_features
        or n_outputs.get(label.task, trees.data.n_outputs) != trees.data.n_outputs
    ):
        raise GradwoodError("its manifest and its trees disagree.")
    training = manifest["training"] and _training(manifest["training"], trees.data.n_outputs)
    residuals = manifest["residuals"] and Residuals.from_json(manifest["residuals"])
    encoding = Encoding(schema, label, weight, query)
    return Contents(encoding, trees, training or None, residuals or None)


def _training(entry: Mapping[str, Any], n_outputs: int) -> Training:
    if not entry["scores"] or len(entry["constant"]) != n_outputs:
        raise GradwoodError("its record of training is incomplete.")
    return Training(
        int(entry["rows"]),
        int(entry["held_out_rows"]),
        str(entry["validation"]),
        scores_from_json(entry["scores"]),
        [float(value) for value in entry["constant"]],
        {name: str(reason) for name, reason in entry["left_out"].items()},
        [str(text) for text in entry["warnings"]],
    )


def _from_xgboost(trees: Trees, name: str) -> Contents:
    data = trees.data
    names = data.feature_names or [f"f{index}" for index in range(data.n_features)]
    categories = {
        feature: list(values)
        for feature, values in zip(names, data.categories, strict=False)
        if values is not None
    }
    task = next((task for task in TASKS if data.objective in TASKS[task].objectives), "regression")
    if data.n_classes:
        label = Label("label", "multiclass", tuple(range(data.n_classes)))
    elif task == "binary" and data.n_outputs == 1:
        label = Label("label", task, (0, 1))
    else:
        label = Label("label", "regression" if task == "binary" else task, ())
    if (best := data.attributes.get("best_iteration")) not in (None, str(data.n_rounds - 1)):
        note([f"All rounds of {name} are used, as by Booster.predict, though {best} was best."])
    return Contents(Encoding(Schema.for_features(names, categories), label), trees, None)
