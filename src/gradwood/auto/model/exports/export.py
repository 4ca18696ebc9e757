"""Writes the trees for other programs, with the encoding that feeds them."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradwood.auto.data.encoder import Encoding
from gradwood.auto.model.exports.onnx import write_onnx, write_onnx_from_columns
from gradwood.auto.model.gw_file import Contents, encoding_to_json
from gradwood.auto.model.xgboost_file import to_xgboost
from gradwood.auto.options.output_paths import refuse_table_name
from gradwood.boost.model.model import BoostedModel
from gradwood.boost.predictor import Predictor
from gradwood.runtime.errors import GradwoodError, Option, suggest
from gradwood.runtime.files import atomic_writer, is_stream, locked
from gradwood.runtime.naming import existing_names, free_name
from gradwood.trees.tree import LEAF, NODE, Tree

ENCODING_FORMAT, ENCODING_VERSION = "gradwood encoding", 3


class ExportFormat(NamedTuple):
    suffixes: tuple[str, ...]  # the default first
    write: Callable[[Predictor, str], bytes]  # is given the file's suffix


FORMATS = {
    "xgboost": ExportFormat((".json", ".ubj"), to_xgboost),
    "onnx": ExportFormat((".onnx",), write_onnx),
}


def export(
    contents: Contents,
    path: Path,
    format: str | None,
    model_name: str | None = None,
    is_default: bool = False,
    inputs: str = "matrix",
) -> tuple[Path, Path]:
    """Return the two paths. With `is_default`, gradwood chose `path`, so it may choose another."""
    by_suffix = {suffix: known for known in FORMATS.values() for suffix in known.suffixes}
    suffixes = list(by_suffix if format is None else find_format(format).suffixes)
    trees, suffix = contents.blend.only_trees("export"), path.suffix.lower()
    if trees.derived.trend is not None:
        cause = "This model adds a trend to its trees, which an export of them would lack."
        raise GradwoodError(cause, " Train with ", Option("set", {"trend": False}), ".")
    if suffix not in suffixes and (format is None or suffix in (*by_suffix, ".gw")):
        raise GradwoodError(f"The name {path} must end in {' or '.join(suffixes)}.")
    refuse_table_name(path, "the trees", " or ".join(suffixes))
    if is_stream(path):
        raise GradwoodError(f"An export is two files, and {path} is not a file. Name one.")
    forest = Predictor(_for_original_labels(trees.model, contents.encoding))
    chosen = by_suffix[suffix if suffix in suffixes else suffixes[0]]
    if inputs == "matrix":
        content = chosen.write(forest, suffix)
    elif inputs == "columns" and chosen is FORMATS["onnx"]:
        content = write_onnx_from_columns(forest, contents)
    else:
        rule = f" is matrix or, for ONNX, columns. It is {inputs!r}, for {chosen.suffixes[0]}."
        raise GradwoodError(Option("inputs"), rule)
    names = [feature.name for feature in contents.encoding.schema.features]
    encoding = {
        "format": ENCODING_FORMAT,
        "version": ENCODING_VERSION,
        "model": model_name,
        "features": [*names, *trees.derived.names(names)],
        "quantiles": list(trees.quantiles),
        **encoding_to_json(contents.encoding),
        "derived": trees.derived.to_json(),
    }
    with locked(path.parent):
        job = _job_of(encoding)
        if is_default:
            path = free_name(path, lambda name: _may_replace_export(name, job))
        sidecar = free_name(_sidecar_of(path), lambda name: _may_replace_sidecar(name, path, job))
        exports = _intact_exports(sidecar) | {path.name: hashlib.sha256(content).hexdigest()}
        with atomic_writer(path) as stream, atomic_writer(sidecar) as text:
            stream.write(content)
            record = encoding | {"exports": exports}
            text.write(json.dumps(record, indent=1, ensure_ascii=False).encode())
    return path, sidecar


def find_format(name: str) -> ExportFormat:
    if name not in FORMATS:
        advice = f"{suggest(str(name), FORMATS)} Choose {' or '.join(FORMATS)}."
        raise GradwoodError(f"There is no format {name!r}.{advice}")
    return FORMATS[name]


def _for_original_labels(model: BoostedModel, encoding: Encoding) -> BoostedModel:
    """Return a forest that gives the second class's probability, or the target with its offset."""
    if not encoding.positive:
        trees = [tree._replace(values=-tree.values, weights=-tree.weights) for tree in model.trees]
        body = replace(model.tree_body, trees=trees)
        return replace(model, body=body, base_score=1 - model.base_score)
    if not encoding.offset:
        return model
    # A last round of single leaves. Were it the base score, float32 would lose each tree's part.
    body = model.tree_body.copy()
    last = range(body.round_bounds[-2], body.round_bounds[-1])
    outputs, trees = [body.outputs[index] for index in last], []
    node = np.zeros(1, NODE)
    node["left"], node["right"], node["cover"] = LEAF, LEAF, 1
    for position, index in enumerate(last):
        is_last = outputs[position] not in outputs[position + 1 :]
        value = np.full_like(model.trees[index].values[:1], encoding.offset * is_last)
        trees.append(Tree(node, value, value, np.empty(0, np.int32)))
    body.append_round(trees, outputs, [])
    return replace(model, body=body)


def _sidecar_of(path: Path) -> Path:
    return path.with_suffix(".encoding.json")


def _read_encoding(path: Path) -> dict[str, Any]:
    """Return an exported encoding, or nothing for any other file."""
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file():
            with path.open("rb") as stream:
                if ENCODING_FORMAT.encode() in (start := stream.read(40)):
                    return dict(json.loads(start + stream.read()))
    return {}


def _intact_exports(sidecar: Path) -> dict[str, str]:
    """Return the files that this encoding was written with, if they are still as written."""
    exports, intact = _read_encoding(sidecar).get("exports"), {}
    for name, digest in exports.items() if isinstance(exports, dict) else ():
        with suppress(OSError, ValueError):
            path = sidecar.with_name(name)
            if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == digest:
                intact[name] = digest
    return intact


def _job_of(encoding: dict[str, Any]) -> object:
    with suppress(KeyError, TypeError):
        return encoding["model"], encoding["target"]["name"], encoding["schema"]["layout"]
    return None


def _may_replace_export(path: Path, job: object) -> bool:
    sidecars = [f for f in existing_names(_sidecar_of(path)) if _job_of(_read_encoding(f)) == job]
    return any(path.name in _intact_exports(sidecar) for sidecar in sidecars)


def _may_replace_sidecar(sidecar: Path, path: Path, job: object) -> bool:
    """Another job's is kept while an export other than `path` needs it."""
    old = _read_encoding(sidecar)
    return bool(old) and (_job_of(old) == job or _intact_exports(sidecar).keys() <= {path.name})
