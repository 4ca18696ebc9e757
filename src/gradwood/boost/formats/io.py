"""Models to and from paths, streams and bytes."""

import io
import os
import warnings
from pathlib import Path
from typing import IO, Any, Protocol

from gradwood.boost.formats.table import FORMATS, decode_model, emit_model, encode_model
from gradwood.boost.model.model import BoostedModel
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath, atomic_writer

ModelTarget = StrPath | IO[Any]


class LiveModel(Protocol):
    """A Booster, ours or XGBoost's, or a Learner."""

    def save_raw(self) -> bytes | bytearray: ...


ModelSource = ModelTarget | bytes | bytearray | memoryview | LiveModel


def write_model(model: BoostedModel, target: ModelTarget, format: str | None) -> None:
    """Write a model. Unless `format` is given, a file's ending chooses it."""
    if isinstance(target, str | os.PathLike):
        path = os.path.expanduser(target)
        if format is None and (format := _format_of(path)) is None:
            warnings.warn(
                f"Saving model in the UBJSON format as {path}. End it in .json or .ubj to choose.",
                UserWarning,
                stacklevel=3,
            )
        pieces: list[bytes] = []  # all before any is written, as a pipe can't take them back
        emit_model(model, format or "ubj", pieces.append)
        with atomic_writer(path) as stream:
            stream.writelines(pieces)
    elif isinstance(target, io.TextIOBase):
        if format in FORMATS and not FORMATS[format].is_text:
            raise GradwoodError(
                "A text stream takes only JSON or another text format. Open it in binary mode."
            )
        target.write(encode_model(model, format or "json").decode())
    elif hasattr(target, "write"):
        format = format or _format_of(str(getattr(target, "name", "")))
        target.write(encode_model(model, format or "ubj"))
    else:
        raise TypeError(f"A model is saved to a path or a stream, not a {type(target).__name__}.")


def _format_of(name: str) -> str | None:
    return {format.suffix: key for key, format in FORMATS.items()}.get(Path(name).suffix.lower())


def read_model(source: ModelSource) -> BoostedModel:
    """Read a model in any format."""
    if isinstance(source, str | os.PathLike):
        path = os.path.expanduser(source)
        try:
            content = Path(path).read_bytes()
        except OSError as error:
            raise GradwoodError(f"Can't open the model {path[:300]}: {error.strerror}.") from None
        return decode_model(content, path)
    if isinstance(source, bytes | bytearray | memoryview):
        return decode_model(source)
    if hasattr(source, "save_raw"):
        return decode_model(source.save_raw())
    if hasattr(source, "read"):
        content = source.read()
        return decode_model(content.encode() if isinstance(content, str) else content)
    raise TypeError(f"Unknown file type {type(source).__name__}. Give a path, a stream or bytes.")
