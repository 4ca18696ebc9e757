"""A model's contents and its .gw file. docs/reference/formats.md describes the manifest."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec
from safetensors import SafetensorError

from gradwood import __version__
from gradwood.auto.data.baseline import Baseline
from gradwood.auto.data.encoder import Encoding, Event
from gradwood.auto.model.lightgbm_file import from_lightgbm, is_lightgbm
from gradwood.auto.model.members.blend import Blend
from gradwood.auto.model.monitor.profile import Profile
from gradwood.auto.model.scores.conformal import Residuals
from gradwood.auto.model.scores.evaluation import ScoredSample, ScoreRecord
from gradwood.auto.model.scores.thresholds import Decision
from gradwood.auto.model.xgboost_file import from_xgboost
from gradwood.auto.options.tasks import TASKS
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath, read_container, write_container
from gradwood.tables import Label, Schema
from gradwood.tables.schema.kinds.numeric import NumericColumn

FORMAT = "gradwood model"
VERSION = 3
_NOT_MODELS = (".csv", ".tsv", ".csv.gz", ".parquet", ".html")
# What a missing key or a bad value raises. msgspec's errors, and ours, are ValueErrors.
_DAMAGE = (LookupError, OverflowError, ValueError, SafetensorError)


@dataclass(frozen=True)
class TrainingRecord:
    """How training went, as the manifest has it. It holds no row, path, clock or thread count."""

    rows: int
    held_out_rows: int
    validation: str
    scores: dict[str, ScoreRecord]
    noise: float | None  # the lead of the first score that chance could give; None if unbounded
    curve_metric: str  # the score that stopped training
    left_out: dict[str, str]
    warnings: list[str]
    constant: list[float]
    constants: dict[str, float]
    #: After a split by time: the first score of simple forecasts, by their descriptions.
    forecasts: dict[str, float] = field(default_factory=dict)
    #: The keywords of `fit` that nothing else here tells, for training another model like this.
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def baseline(self) -> Baseline:
        return Baseline(self.constant, self.constants)


@dataclass(frozen=True)
class Contents:
    encoding: Encoding
    blend: Blend
    training: TrainingRecord | None  # None for a model that came from XGBoost or LightGBM
    residuals: Residuals | None = None  # for regression
    decision: Decision | None = None  # for two classes
    profile: Profile | None = None
    # For the report of a model that has just been trained. They are never saved.
    sample: ScoredSample | None = None
    notes: Sequence[str] = ()

    @property
    def threshold(self) -> float | None:
        return self.decision.threshold if self.decision else None

    @property
    def is_nameless(self) -> bool:
        """Whether this is a model from XGBoost that has no column names."""
        trees = self.blend.trees
        return trees is not None and self.training is None and not trees.model.features.names


class _Manifest(msgspec.Struct):
    target: dict[str, Any]
    roles: dict[str, str | None]
    schema: dict[str, Any]
    positive: int
    offset: float
    members: list[dict[str, Any]]
    training: TrainingRecord | None
    residuals: Residuals | None
    exposure: dict[str, Any] | None = None
    event: tuple[dict[str, Any], Literal[0, 1]] | None = None
    decision: Decision | None = None
    profile: Profile | None = None


def save(contents: Contents, path: StrPath) -> None:
    write_container(path, FORMAT, VERSION, *_to_manifest(contents))


def load(path: StrPath, threads: int | None) -> Contents:
    """Read a .gw file or, if it starts as XGBoost's or LightGBM's do, one of those."""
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
        content = Path(path).read_bytes()
        read = from_lightgbm if is_lightgbm(content) else from_xgboost
        encoding, trees = read(content, name, threads)
        return Contents(encoding, Blend([trees]), None)
    manifest, files = read_container(path, FORMAT, VERSION)
    try:
        return _from_manifest(manifest, msgspec.convert(manifest["version"], int), files, threads)
    except _DAMAGE as error:
        text = str(error) if isinstance(error, msgspec.ValidationError) else repr(error)
        cause = error if isinstance(error, GradwoodError) else f"{text}."
        raise GradwoodError(f"{name} is damaged: ", cause, " Copy it again, or retrain.") from error


def to_state(contents: Contents) -> dict[str, Any]:
    """Return the file's parts for a pickle, which then opens in later versions as the file does."""
    manifest, files = _to_manifest(contents)
    state = {"version": VERSION, "manifest": json.dumps(manifest), "files": files}
    return state | {"threads": contents.blend.first.threads}


def from_state(state: Mapping[str, Any]) -> Contents:
    if (version := state["version"]) > VERSION:
        raise GradwoodError("This model was pickled by a newer gradwood. Upgrade to open it.")
    return _from_manifest(json.loads(state["manifest"]), version, state["files"], state["threads"])


def encoding_to_json(encoding: Encoding) -> dict[str, Any]:
    roles = {"weight": encoding.weight, "query": encoding.query}
    return {
        "target": encoding.label.to_json(),
        "roles": roles,
        "schema": encoding.schema.to_json(),
        "exposure": encoding.exposure and encoding.exposure.to_json(),
        "event": encoding.event and [encoding.event.label.to_json(), encoding.event.positive],
    }


def _to_manifest(contents: Contents) -> tuple[dict[str, Any], dict[str, bytes]]:
    weighted = zip(contents.blend.members, contents.blend.weights, strict=True)
    stored = [member.to_stored(weight) for member, weight in weighted]
    manifest = {
        "written_by": __version__,
        **encoding_to_json(contents.encoding),
        "positive": contents.encoding.positive,
        "offset": contents.encoding.offset,
        "members": [entry for entry, _ in stored],
        "training": contents.training and asdict(contents.training),
        "residuals": contents.residuals and asdict(contents.residuals),
        "decision": contents.decision and asdict(contents.decision),
        "profile": contents.profile and asdict(contents.profile),
    }
    return manifest, {name: content for _, files in stored for name, content in files.items()}


def _from_manifest(
    record: dict[str, Any], version: int, files: dict[str, bytes], threads: int | None
) -> Contents:
    manifest = msgspec.convert(_from_version_1(record) if version < 2 else record, _Manifest)
    label, schema = Label.from_json(manifest.target), Schema.from_json(manifest.schema)
    positive, offset, training = manifest.positive, manifest.offset, manifest.training
    if positive not in ((0, 1) if label.task == "binary" else (1,)) or not math.isfinite(offset):
        raise GradwoodError("its positive class or its offset is impossible.")
    weight, query = manifest.roles["weight"], manifest.roles["query"]
    exposure = NumericColumn.from_json(manifest.exposure) if manifest.exposure else None
    event = manifest.event and Event(Label.from_json(manifest.event[0]), manifest.event[1])
    encoding = Encoding(schema, label, weight, query, positive, offset, exposure, event)
    for name, histogram in manifest.profile.columns.items() if manifest.profile else ():
        owners = exposure.features if exposure and histogram.feature < 0 else schema.features
        if owners[histogram.feature].column != name:
            raise GradwoodError("its profile and its schema disagree.")
    horizon = manifest.residuals and manifest.residuals.horizon
    if horizon and horizon.feature >= len(schema.features):
        raise GradwoodError("its residuals and its schema disagree.")
    blend = Blend.from_stored(manifest.members, files, encoding, threads)
    by_task = {"binary": len(label.classes) - 1, "multiclass": len(label.classes)}
    n_outputs = by_task.get(label.task, blend.first.n_outputs)
    if label.task not in TASKS or any(member.n_outputs != n_outputs for member in blend.members):
        raise GradwoodError(f"its manifest and its {blend.kind} disagree.")
    if training and not (training.scores and len(training.constant) == n_outputs):
        raise GradwoodError("its record of training is incomplete.")
    return Contents(
        encoding, blend, training, manifest.residuals, manifest.decision, manifest.profile
    )


def _from_version_1(manifest: dict[str, Any]) -> dict[str, Any]:
    if training := manifest["training"] and msgspec.convert(manifest["training"], dict):
        scores = msgspec.convert(training["scores"], dict[str, ScoreRecord])
        for metric in list(scores)[:1]:
            noise = 0.005 * abs(scores[metric]["constant"] or 0)  # it was assumed, not measured
            training |= {"noise": noise, "constants": {}, "curve_metric": metric}
    return manifest | {"positive": 1, "offset": 0.0, "training": training}
