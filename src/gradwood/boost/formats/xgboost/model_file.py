"""XGBoost's model file, as JSON and as UBJSON."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gradwood.boost.formats.base import Content, Emit, ModelFormat
from gradwood.boost.formats.xgboost import json_text, ubjson
from gradwood.boost.formats.xgboost.document import from_document, to_document
from gradwood.boost.model.model import BoostedModel
from gradwood.runtime.errors import GradwoodError


def _write(write: Callable[[Any, Emit], None], model: BoostedModel, emit: Emit) -> None:
    try:
        write(to_document(model), emit)
    except UnicodeEncodeError as error:
        raise GradwoodError(
            f"The name or attribute that holds {error.object[error.start]!r} cannot be saved as "
            "UTF-8. Rename it."
        ) from None


def _read(loads: Callable[[Content], Any], content: Content) -> BoostedModel:
    try:
        with np.errstate(over="ignore", invalid="ignore"):  # beyond float32 is infinite
            return from_document(loads(content))
    except GradwoodError as error:
        raise GradwoodError(
            error,
            ". It is cut off, damaged, or not a model in XGBoost's JSON or UBJSON format. Copy it "
            "again, or save the model again.",
        ) from None


_JSON_START, _UBJSON_START = re.compile(rb'\s*\{\s*"').match, re.compile(rb"\{[LlIiU$#]").match

JSON = ModelFormat(
    ".json", _JSON_START, partial(_read, json_text.loads), partial(_write, json_text.write), True
)
UBJSON = ModelFormat(
    ".ubj", _UBJSON_START, partial(_read, ubjson.loads), partial(_write, ubjson.write)
)
