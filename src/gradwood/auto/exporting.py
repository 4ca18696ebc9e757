"""Writes the trees for other programs, with the encoding that feeds them."""

import json
from dataclasses import replace
from pathlib import Path

from gradwood.auto.paths import refuse_table_name
from gradwood.auto.storage import Contents, encoding_to_json
from gradwood.boost.model_file import encode_model
from gradwood.runtime.errors import GradwoodError, suggest
from gradwood.runtime.files import atomic_writer

FORMAT = "gradwood encoding"
VERSION = 1
_FORMATS = {".json": "xgboost", ".ubj": "xgboost", ".onnx": "onnx"}


def export(contents: Contents, path: Path, format: str | None) -> tuple[Path, Path]:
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
    if (format or _FORMATS[suffix]) == "onnx":
        from gradwood.auto.onnx_graph import to_onnx

        content = to_onnx(trees.data, trees.link, trees.base_margin())
    else:
        # With no names in the file, XGBoost takes the plain matrix that `transform` gives.
        unnamed = replace(trees.data, feature_names=[], categories=[])
        content = encode_model(unnamed, "json" if suffix == ".json" else "ubj")
    names = [feature.name for feature in contents.encoding.schema.features]
    encoding = {
        "format": FORMAT,
        "version": VERSION,
        "features": [*names, *trees.derived.names(names)],
        "quantiles": list(trees.quantiles),
        **encoding_to_json(contents.encoding),
        "derived": trees.derived.to_json(),
    }
    beside = path.with_suffix(".encoding.json")
    with atomic_writer(path) as stream, atomic_writer(beside) as text:
        stream.write(content)
        text.write(json.dumps(encoding, indent=1, ensure_ascii=False).encode())
    return path, beside
