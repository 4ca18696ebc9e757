"""Every model format, one entry each."""

import re

from gradwood.boost.formats.base import Emit, ModelFormat
from gradwood.boost.formats.xgboost import model_file as xgboost
from gradwood.boost.model.model import BoostedModel
from gradwood.runtime.errors import GradwoodError

FORMATS: dict[str, ModelFormat] = {"json": xgboost.JSON, "ubj": xgboost.UBJSON}

#: Files that are often mistaken for a model file, known by their first bytes.
_OTHER_FILES = {
    rb"\x80[\x02-\x05]|c(copy_?reg|xgboost)": (
        "is a pickle, which gradwood never opens as a model because that can run code. If it is "
        "XGBoost's and you trust it, call gradwood.xgb.install() and convert it: "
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
    rb"tree\r?\nversion=": "is a LightGBM model. Open it with gradwood.load",
    rb'\s*\{\s*"name":\s*"tree",\s*"version"': (
        "is a dump of a LightGBM model. Write the model with save_model('model.txt')"
    ),
    rb'CBM1|\s*\{\s*"(ctr_data|features_info|model_info|oblivious_trees)"': (
        "is a CatBoost model, which gradwood can't read. Use CatBoost, or train again"
    ),
    rb"\Z": "is empty. Copy it again, or save the model again",
}


def encode_model(model: BoostedModel, format: str = "ubj") -> bytes:
    """Return the content of a model file."""
    pieces: list[bytes] = []
    emit_model(model, format, pieces.append)
    return b"".join(pieces)


def emit_model(model: BoostedModel, format: str, emit: Emit) -> None:
    """Write a model file piece by piece, which saves a copy of all of it."""
    if not model.n_features:
        raise GradwoodError("The model has seen no data, so there is nothing to save. Train it.")
    if format not in FORMATS:
        choices = " or ".join(map(repr, FORMATS))
        raise GradwoodError(f"Unknown model format {format!r}: choose {choices}.")
    FORMATS[format].write(model, emit)


def decode_model(
    content: bytes | bytearray | memoryview, source: str = "the model"
) -> BoostedModel:
    """Read a model file of any format. `source` names it in errors."""
    content = content if isinstance(content, bytearray) else bytes(content)
    head = bytes(content[:512])
    format = next((format for format in FORMATS.values() if format.sniff(head)), None)
    for pattern, explanation in _OTHER_FILES.items():
        if format in (None, xgboost.JSON) and re.match(pattern, head, re.DOTALL):
            raise GradwoodError(f"Cannot load {source}: it {explanation}.")
    try:
        return (format or xgboost.JSON).read(content)
    except GradwoodError as error:
        raise GradwoodError(f"Cannot load {source}: ", error) from None
