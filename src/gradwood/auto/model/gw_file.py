"""A model's contents and its .gw file. docs/reference/formats.md describes the manifest."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy

from gradwood import __version__
from gradwood.auto.data.baseline import Baseline
from gradwood.auto.data.encoder import Encoding
from gradwood.auto.model.blend import Members
from gradwood.auto.model.conformal import Residuals
from gradwood.auto.model.derived import Derived
from gradwood.auto.model.evaluation import finite, number, scores_from_json, scores_to_json
from gradwood.auto.model.net import Net
from gradwood.auto.model.trees import Trees
from gradwood.auto.model.xgboost_import import from_xgboost
from gradwood.auto.options.tasks import TASKS
from gradwood.report import Score
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath, read_container, write_container
from gradwood.tables import Label, Schema

FORMAT = "gradwood model"
VERSION = 2
_TREES_FILE, _DERIVED_FILE = "trees.ubj", "derived.safetensors"
_NET_FILE = "net.safetensors"
_NOT_MODELS = (".csv", ".tsv", ".csv.gz", ".parquet", ".html")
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
    """How training went. It holds no row, path, clock or thread count.

    noise         the lead of the first score that chance could give
    curve_metric  the score that stopped training
    """

    rows: int
    held_out_rows: int
    validation: str
    scores: list[Score]
    noise: float
    baseline: Baseline
    curve_metric: str
    left_out: dict[str, str]
    warnings: list[str]


@dataclass(frozen=True)
class Contents:
    encoding: Encoding
    members: Members
    training: Training | None  # None for a model that came from XGBoost
    residuals: Residuals | None = None  # for regression


def save(contents: Contents, path: StrPath) -> None:
    write_container(path, FORMAT, VERSION, *_to_manifest(contents))


def to_state(contents: Contents) -> dict[str, Any]:
    """Return the file's parts for a pickle, which then opens in later versions as the file does."""
    manifest, files = _to_manifest(contents)
    state = {"version": VERSION, "manifest": json.dumps(manifest), "files": files}
    return state | {"threads": contents.members.first.threads}


def from_state(state: Mapping[str, Any]) -> Contents:
    if state["version"] > VERSION:
        raise GradwoodError("This model was pickled by a newer gradwood. Upgrade to open it.")
    manifest = _migrated(json.loads(state["manifest"]), state["version"])
    return _from_manifest(manifest, state["files"], state["threads"])


def _to_manifest(contents: Contents) -> tuple[dict[str, Any], dict[str, bytes]]:
    members, training = contents.members, contents.training
    entries, files = [], {}
    if trees := members.trees:
        entries.append(_trees_entry(trees, 1 - members.net_weight))
        files[_TREES_FILE] = trees.to_bytes()
        if trees.derived.sources:
            files[_DERIVED_FILE] = safetensors.numpy.save(trees.derived.to_arrays())
    if net := members.net:
        entry = {"kind": "net", "file": _NET_FILE, "weight": members.net_weight}
        entries.append(entry | net.to_json())
        files[_NET_FILE] = net.to_bytes()
    manifest = {
        "written_by": __version__,
        **encoding_to_json(contents.encoding),
        "positive": contents.encoding.positive,
        "offset": contents.encoding.offset,
        "members": entries,
        "training": training and _training_to_json(training),
        "residuals": contents.residuals and contents.residuals.to_json(),
    }
    return manifest, files


def _training_to_json(training: Training) -> dict[str, Any]:
    entry = {name: value for name, value in vars(training).items() if name != "baseline"}
    return entry | {
        "scores": scores_to_json(training.scores),
        "noise": finite(training.noise),
        "constant": list(training.baseline.usual),
        "constants": dict(training.baseline.by_metric),
    }


def _trees_entry(trees: Trees, weight: float) -> dict[str, Any]:
    return {
        "kind": "trees",
        "file": _TREES_FILE,
        "derived": _DERIVED_FILE if trees.derived.sources else None,
        "weight": weight,
        "parameters": trees.parameters,
        "curves": {name: [finite(y) for y in curve] for name, curve in trees.curves.items()},
    }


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
    if start[:1] != b"{" and start != b"PK" and name.lower().endswith(_NOT_MODELS):
        raise GradwoodError(
            f"{name} is not a model. Give the .gw file that training wrote first, then the data."
        )
    if start != b"PK" and (start.startswith(b"{") or not name.endswith(".gw")):
        encoding, trees = from_xgboost(Path(path).read_bytes(), name, threads)
        return Contents(encoding, Members(trees), None)
    manifest, files = read_container(path, FORMAT, VERSION)
    try:
        return _from_manifest(_migrated(manifest, manifest["version"]), files, threads)
    except _DAMAGE as error:
        cause = error if isinstance(error, GradwoodError) else f"{error!r}."
        raise GradwoodError(f"{name} is damaged: {cause} Copy it again, or train anew.") from error


def _migrated(manifest: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the manifest as the present version would have it."""
    if version < 2:
        manifest |= {"positive": 1, "offset": 0.0}
        if training := manifest["training"]:
            metric, first = next(iter(training["scores"].items()), ("", {"constant": 0}))
            noise = 0.005 * abs(first["constant"] or 0)  # it was taken to be this, not measured
            training |= {"noise": noise, "constants": {}, "curve_metric": metric}
    return manifest


def _from_manifest(
    manifest: Mapping[str, Any], files: Mapping[str, bytes], threads: int | None
) -> Contents:
    label, schema = Label.from_json(manifest["target"]), Schema.from_json(manifest["schema"])
    members = _members(manifest["members"], files, len(schema.features), threads)
    trees, net, n_outputs = members.trees, members.net, members.first.n_outputs
    expected = {"binary": len(label.classes) - 1, "multiclass": len(label.classes)}
    if label.task not in TASKS or expected.get(label.task, n_outputs) != n_outputs:
        raise GradwoodError(f"its manifest and its {members.kind} disagree.")
    if trees and len(schema.features) != trees.n_features:
        raise GradwoodError("its manifest and its trees disagree.")
    if net and (net.task, net.n_outputs) != (label.task, n_outputs):
        raise GradwoodError("its manifest and its net disagree.")
    training = manifest["training"] and _training(manifest["training"], n_outputs)
    residuals = manifest["residuals"] and Residuals.from_json(manifest["residuals"])
    positive, offset = manifest["positive"], float(manifest["offset"])
    if positive not in ((0, 1) if label.task == "binary" else (1,)) or not math.isfinite(offset):
        raise GradwoodError("its positive class or its offset is impossible.")
    roles = manifest["roles"]
    encoding = Encoding(schema, label, roles["weight"], roles["query"], int(positive), offset)
    return Contents(encoding, members, training or None, residuals or None)


def _members(
    entries: Sequence[Mapping[str, Any]],
    files: Mapping[str, bytes],
    n_features: int,
    threads: int | None,
) -> Members:
    weights = {entry["kind"]: float(entry["weight"]) for entry in entries}
    if [entry["kind"] for entry in entries] not in (["trees"], ["net"], ["trees", "net"]):
        raise GradwoodError(f"a version {VERSION} file holds one forest, one net, or both.")
    if not (min(weights.values()) >= 0 and math.isclose(sum(weights.values()), 1)):
        raise GradwoodError("its members' weights do not add up to 1.")
    trees = _trees(entries[0], files, n_features, threads) if "trees" in weights else None
    if "net" not in weights:
        return Members(trees)
    net = Net.restore(entries[-1], files[entries[-1]["file"]], n_features, threads)
    return Members(trees, net, weights["net"])


def _trees(
    entry: Mapping[str, Any], files: Mapping[str, bytes], n_features: int, threads: int | None
) -> Trees:
    trees = Trees.from_bytes(files[entry["file"]], entry["file"], threads)
    trees.parameters = dict(entry["parameters"])
    trees.curves = {name: [number(y) for y in curve] for name, curve in entry["curves"].items()}
    if entry["derived"] is not None:
        arrays = safetensors.numpy.load(files[entry["derived"]])
        trees.derived = Derived.from_arrays(arrays, n_features)
    return trees


def _training(entry: Mapping[str, Any], n_outputs: int) -> Training:
    if not entry["scores"] or len(entry["constant"]) != n_outputs:
        raise GradwoodError("its record of training is incomplete.")
    return Training(
        int(entry["rows"]),
        int(entry["held_out_rows"]),
        str(entry["validation"]),
        scores_from_json(entry["scores"]),
        math.inf if entry["noise"] is None else float(entry["noise"]),
        Baseline(
            [float(value) for value in entry["constant"]],
            {name: float(value) for name, value in entry["constants"].items()},
        ),
        str(entry["curve_metric"]),
        {name: str(reason) for name, reason in entry["left_out"].items()},
        [str(text) for text in entry["warnings"]],
    )
