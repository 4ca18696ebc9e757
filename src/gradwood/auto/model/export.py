"""Writes the trees for other programs, with the encoding that feeds them."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gradwood.auto.data.encoder import Encoding
from gradwood.auto.model.gw_file import Contents, encoding_to_json
from gradwood.auto.model.trees import Trees
from gradwood.auto.options.output_paths import refuse_table_name
from gradwood.boost.formats.table import encode_model
from gradwood.boost.formats.xgboost.compatibility import with_one_base_score
from gradwood.boost.model.model import BoostedModel
from gradwood.runtime.errors import GradwoodError, suggest
from gradwood.runtime.files import atomic_writer, is_stream, locked
from gradwood.runtime.naming import existing_names, free_name
from gradwood.trees.tree import LEAF, NODE, Tree

FORMAT = "gradwood encoding"
VERSION = 2
_FORMATS = {".json": "xgboost", ".ubj": "xgboost", ".onnx": "onnx"}


def export(
    contents: Contents,
    path: Path,
    format: str | None,
    *,
    model_name: str | None = None,
    is_default: bool = False,
) -> tuple[Path, Path]:
    """Return the two paths. With `is_default`, gradwood chose `path`, so it may give way."""
    suffixes = [suffix for suffix, name in _FORMATS.items() if format in (name, None)]
    if not suffixes:
        raise GradwoodError(
            f"There is no format {format!r}.{suggest(str(format), _FORMATS.values())} "
            "Choose xgboost or onnx."
        )
    trees, suffix = contents.members.only_trees("export"), path.suffix.lower()
    if suffix not in suffixes and (format is None or suffix in (*_FORMATS, ".gw")):
        raise GradwoodError(f"The name {path} must end in {' or '.join(suffixes)}.")
    refuse_table_name(path, "the trees", " or ".join(suffixes))
    if is_stream(path):
        raise GradwoodError(f"An export is two files, and {path} is not a file. Name one.")
    forest = Trees(_in_the_labels_terms(trees.data, contents.encoding), trees.threads)
    if (format or _FORMATS[suffix]) == "onnx":
        from gradwood.auto.model.onnx import to_onnx

        content = to_onnx(forest.data, forest.link, forest.base_margin())
    else:
        # With no names in the file, XGBoost takes the plain matrix that `transform` gives.
        unnamed = replace(
            forest.data, features=replace(forest.data.features, names=[], categories=[])
        )
        content = encode_model(with_one_base_score(unnamed), "json" if suffix == ".json" else "ubj")
    names = [feature.name for feature in contents.encoding.schema.features]
    encoding = {
        "format": FORMAT,
        "version": VERSION,
        "model": model_name,
        "features": [*names, *trees.derived.names(names)],
        "quantiles": list(trees.quantiles),
        **encoding_to_json(contents.encoding),
        "derived": trees.derived.to_json(),
    }
    with locked(path.parent):
        if is_default:
            path = free_name(path, lambda it: _is_own_export(it, encoding))
        beside = free_name(_beside(path), lambda it: _is_own_encoding(it, path, encoding))
        exports = _exports(beside) | {path.name: hashlib.sha256(content).hexdigest()}
        with atomic_writer(path) as stream, atomic_writer(beside) as text:
            stream.write(content)
            record = encoding | {"exports": exports}
            text.write(json.dumps(record, indent=1, ensure_ascii=False).encode())
    return path, beside


def _in_the_labels_terms(data: BoostedModel, encoding: Encoding) -> BoostedModel:
    """Return a forest that gives the second class's probability, or the target with its offset."""
    if not encoding.positive:
        trees = [tree._replace(values=-tree.values, weights=-tree.weights) for tree in data.trees]
        return replace(
            data, body=replace(data.tree_body, trees=trees), base_score=1 - data.base_score
        )
    if not encoding.offset:
        return data
    # A last round of single leaves. Were it the base score, float32 would lose each tree's part.
    body = data.tree_body.copy()
    last = range(body.round_bounds[-2], body.round_bounds[-1])
    outputs, trees = [body.outputs[index] for index in last], []
    node = np.zeros(1, NODE)
    node["left"], node["right"], node["cover"] = LEAF, LEAF, 1
    for place, index in enumerate(last):
        is_last = outputs[place] not in outputs[place + 1 :]
        value = np.full_like(data.trees[index].values[:1], encoding.offset * is_last)
        trees.append(Tree(node, value, value, np.empty(0, np.int32)))
    body.append_round(trees, outputs, [])
    return replace(data, body=body)


def _beside(path: Path) -> Path:
    return path.with_suffix(".encoding.json")


def _read_encoding(path: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file():
            with path.open("rb") as stream:
                if FORMAT.encode() in (start := stream.read(40)):
                    return dict(json.loads(start + stream.read()))
    return None


def _exports(beside: Path) -> dict[str, str]:
    """Return the files that this encoding was written with, if they are still as written."""
    found = {}
    with suppress(AttributeError):
        for name, digest in (_read_encoding(beside) or {}).get("exports", {}).items():
            with suppress(OSError, ValueError):
                if (path := beside.with_name(name)).is_file():
                    with path.open("rb") as stream:
                        if hashlib.file_digest(stream, "sha256").hexdigest() == digest:
                            found[name] = digest
    return found


def _is_same_job(beside: Path, encoding: dict[str, Any]) -> bool:
    def job(record: Any) -> Any:
        return record["model"], record["target"]["name"], record["schema"]["layout"]

    with suppress(KeyError, TypeError):
        return bool(job(_read_encoding(beside)) == job(encoding))
    return False


def _is_own_export(path: Path, encoding: dict[str, Any]) -> bool:
    encodings = existing_names(_beside(path))
    return any(_is_same_job(it, encoding) and path.name in _exports(it) for it in encodings)


def _is_own_encoding(beside: Path, path: Path, encoding: dict[str, Any]) -> bool:
    """Another job's is kept while an export other than `path` needs it."""
    if _read_encoding(beside) is None:
        return False
    return _is_same_job(beside, encoding) or _exports(beside).keys() <= {path.name}
