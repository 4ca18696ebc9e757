"""XGBoost's model file, as JSON and as UBJSON. Whatever is read has been validated."""

import re

import numpy as np

from gradwood.boost.formats.xgboost import json_text, ubjson
from gradwood.boost.formats.xgboost.document import from_document, to_document
from gradwood.boost.model.model import ModelData
from gradwood.runtime.errors import GradwoodError

__all__ = ["decode_model", "encode_model"]

_ENCODERS = {"json": json_text.dumps, "ubj": ubjson.dumps}
_UBJSON = re.compile(rb"\{[LlIiU$#]")

#: Files that are often mistaken for a model file, known by their first bytes.
_OTHER_FILES = {
    rb"\x80[\x02-\x05]|c(copy_?reg|xgboost)": (
        "is a pickle, which gradwood never opens as a model because that can run code. If it is "
        "XGBoost's and you trust it, convert it with the XGBoost release that wrote it: "
        "pickle.load(open(path, 'rb')).save_model('model.json'), or likewise with joblib.load"
    ),
    rb"binf|bs64|CONFIG-offset:|.{136}.\0{7}[\w:]+.\0{7}(gbtree|gblinear|dart)": (
        "is in XGBoost's old binary format. Convert it to JSON with a release from 1.0 to 3.0: "
        "xgboost.Booster(model_file=path).save_model('model.json')"
    ),
    rb"\x1f\x8b|\x78[\x01\x5e\x9c\xda]|BZh|\xfd7zXZ": (
        "is compressed. Unpack it; or, if it is a pickle from joblib that you trust, convert it "
        "where XGBoost is installed: joblib.load(path).save_model('model.json')"
    ),
    rb"PK\x03\x04": "is a zip archive. If it is a .gw model, open it with gradwood.load",
    rb'booster\[0\]|0:(\[|leaf)|bias:|\[\s*\{\s*"(nodeid|bias)"': (
        "is a dump, which is for reading and cannot be loaded. Write the model with save_model"
    ),
    rb"tree\r?\nversion=": "is a LightGBM model. Only XGBoost's format can be loaded",
    rb"\Z": "is empty. Copy it again, or save the model again",
}


def encode_model(model: ModelData, format: str = "ubj") -> bytes:
    """Return the content of a model file in the format "json" or "ubj"."""
    if format not in _ENCODERS:
        raise GradwoodError(f"Unknown model format {format!r}: choose 'json' or 'ubj'.")
    try:
        return _ENCODERS[format](to_document(model))
    except UnicodeEncodeError as error:
        raise GradwoodError(
            f"The name or attribute that holds {error.object[error.start]!r} cannot be saved as "
            "UTF-8. Rename it."
        ) from None


def decode_model(content: bytes | bytearray | memoryview, source: str = "the model") -> ModelData:
    """Read a model file of either format. `source` names it in errors."""
    content = bytes(content)
    for pattern, explanation in _OTHER_FILES.items():
        if re.match(pattern, content[:512], re.DOTALL):
            raise GradwoodError(f"Cannot load {source}: it {explanation}.")
    try:
        with np.errstate(over="ignore", invalid="ignore"):  # beyond float32 is infinite
            return from_document((ubjson if _UBJSON.match(content) else json_text).loads(content))
    except GradwoodError as error:
        raise GradwoodError(
            f"Cannot load {source}: {error}. It is cut off, damaged, or not a model in XGBoost's "
            "JSON or UBJSON format. Copy it again, or save the model again."
        ) from None
