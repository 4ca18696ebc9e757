"""JSON as XGBoost reads and writes it: strict about number types, and with few escapes."""

import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from gradwood.runtime.errors import GradwoodError

# XGBoost decodes these five and no others, so all else is written as it is.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})
# It also leaves a backslash unescaped before any "u", as in C:\users.
_BACKSLASHES = re.compile(rb"\\\\|\\(?=u(?![0-9a-fA-F]{4}))")
#: From this size of file, msgspec repays its import.
MIN_MSGSPEC_BYTES = 2**20


def dumps(value: Any) -> bytes:
    """Encode dicts, lists, strings, numbers and arrays. Floats are written as float32."""
    return _text(value).encode()


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        if not value.size:
            return "[]"
        if value.dtype.kind == "f":
            return f"[{_floats(value)}]"
        return repr(value.tolist()).replace(" ", "")
    if isinstance(value, str):
        return _quoted(value)
    if isinstance(value, dict):
        return "{" + ",".join(f"{_quoted(key)}:{_text(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_text, value)) + "]"
    if isinstance(value, float | np.floating):
        return _floats(np.array([value], np.float32))
    return str(int(value))


@lru_cache(256)  # every tree has the same keys
def _quoted(text: str) -> str:
    return f'"{text.translate(_ESCAPES)}"'


def _floats(values: Any) -> str:
    """The shortest digits that read back as the same float32, always with a point or exponent."""
    text = b",".join(values.astype("S24").tolist()).decode()
    return text.replace("nan", "NaN").replace("inf", "Infinity")


def loads(content: bytes) -> Any:
    if b"\0" not in content[:4] and b"\\u" in content:  # UTF-8, as XGBoost writes it
        content = _BACKSLASHES.sub(rb"\\\\", content)
    if len(content) >= MIN_MSGSPEC_BYTES:
        import msgspec

        # It refuses NaN, Infinity, control characters and all encodings but UTF-8.
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(content)
    try:
        return json.loads(content, strict=False)
    except RecursionError:
        raise GradwoodError("it is nested too deeply") from None
    except ValueError as error:
        raise GradwoodError(f"it is not valid JSON: {error}") from None
