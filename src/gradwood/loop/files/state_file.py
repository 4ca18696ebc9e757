"""The checkpoint file: nested plain values as JSON, with the arrays beside it. No pickle."""

import io
import sys
from collections import Counter
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradwood.loop.files.tensor_types import from_stored, is_storable, to_storable
from gradwood.loop.torch_internals import sparse_parts
from gradwood.runtime.errors import GradwoodError, import_extra
from gradwood.runtime.files import StrPath, read_container, read_manifest, write_container

PLAIN = frozenset({type(None), bool, int, float, str})
_TENSORS = "tensors.safetensors"
# From np.load, safetensors, PyTorch, and a member that is missing.
_DAMAGE = (EOFError, KeyError, RuntimeError, ValueError)


class StateFormat(NamedTuple):
    kind: str
    version: int
    noun: str


CHECKPOINT = StateFormat("gradwood checkpoint", 3, "checkpoint")


def write_state(
    path: Path, state: dict[str, Any], written: int | None = None, form: StateFormat = CHECKPOINT
) -> None:
    """Replace the file at `path`, atomically. `written` is the time, for `written_at` to find."""
    members: dict[str, bytes] = {}
    tensors: dict[Any, str] = {}
    manifest = {"written": written, "state": _encode(state, members, tensors)}
    if tensors:
        copies, manifest["types"] = to_storable({name: tensor for tensor, name in tensors.items()})
        members[_TENSORS] = import_module("safetensors.torch").save(copies)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_container(path, form.kind, form.version, manifest, members)


def written_at(path: Path) -> int:
    """Return a checkpoint's time in nanoseconds, or 0 if there is no file.

    The time in the file survives copying. An old or damaged one has only the file system's.
    """
    written = read_manifest(path).get("written")
    return written if type(written) is int else path.stat().st_mtime_ns if path.exists() else 0


def is_state_file(path: Path) -> bool:
    return read_manifest(path).get("format") == CHECKPOINT.kind


def read_state(path: StrPath, form: StateFormat = CHECKPOINT) -> dict[str, Any]:
    """Return the state that `write_state` was given, with its tensors on the CPU."""
    from safetensors import SafetensorError

    if not Path(path).is_file():
        raise GradwoodError(f"There is no {form.noun} at {path}. Check the path, or start afresh.")
    manifest, members = read_container(path, form.kind, form.version)
    try:
        tensors = {}
        if _TENSORS in members:
            import_extra("torch", "torch", "A net's checkpoint")
            stored = import_module("safetensors.torch").load(members.pop(_TENSORS))
            tensors = from_stored(stored, manifest.get("types", {}))
        if not isinstance(state := _decode(manifest["state"], members, tensors), dict):
            raise ValueError("its state is not a dict")
        return state
    except (*_DAMAGE, SafetensorError) as error:
        raise GradwoodError(f"{path} is damaged ({error!r}). Use another {form.noun}.") from error


def _encode(value: Any, members: dict[str, bytes], tensors: dict[Any, str]) -> Any:
    """Plain values and lists are stored as they are, and all else as {kind: content}."""
    if type(value) in PLAIN:
        return value
    if isinstance(value, list | tuple):
        plain = PLAIN.issuperset(map(type, value))
        items = list(value) if plain else [_encode(item, members, tensors) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        pairs = [[_encode(part, members, tensors) for part in pair] for pair in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, np.generic) and not isinstance(value.item(), np.generic):
        return _encode(value.item(), members, tensors)
    if isinstance(value, bytes | bytearray):
        members[name := f"{len(members)}.bin"] = bytes(value)
        return {"bytes": name}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        np.save(stream := io.BytesIO(), value, allow_pickle=False)
        members[name := f"{len(members)}.npy"] = stream.getvalue()
        return {"array": name}
    if (torch := sys.modules.get("torch")) and torch.is_tensor(value):
        if value.is_sparse:
            parts = (*sparse_parts(value), tuple(value.shape))
            return {"sparse": _encode(parts, members, tensors)}
        if not is_storable(value):
            raise GradwoodError(
                f"A checkpoint can't hold a tensor of type {value.dtype} and layout "
                f"{value.layout} on {value.device}. Make it a dense tensor, or a sparse COO one."
            )
        # Tied weights are one object, and are stored once.
        name = tensors.setdefault(value, str(len(tensors)))
        return {"tensor": name}
    kind = "NumPy array of objects" if isinstance(value, np.ndarray) else type(value).__name__
    raise GradwoodError(
        f"A checkpoint can't hold a {kind}. Make each state_dict return only "
        "numbers, text, bytes, arrays and tensors, in lists, tuples and dicts."
    )


def _decode(value: Any, members: dict[str, bytes], tensors: dict[str, Any]) -> Any:
    """Undo `_encode`. The patterns check the record's structure."""
    match value:
        case list():
            return [_decode(item, members, tensors) for item in value]
        case {"tuple": list(items)}:
            return tuple(_decode(items, members, tensors))
        case {"dict": list(pairs)}:
            return _as_dict(_decode(pairs, members, tensors))
        case {"counter": list(pairs)}:
            return Counter(_as_dict(_decode(pairs, members, tensors)))
        case {"bytes": str(name)}:
            return members[name]
        case {"array": str(name)}:
            return np.load(io.BytesIO(members[name]), allow_pickle=False)
        case {"tensor": str(name)}:
            return tensors[name]
        case {"sparse": {"tuple": [{"tensor": _}, {"tensor": _}, {"tuple": list(shape)}] as parts}}:
            if all(type(size) is int for size in shape):
                parts = _decode(parts, members, tensors)
                return sys.modules["torch"].sparse_coo_tensor(*parts, check_invariants=True)
    if isinstance(value, dict):
        raise ValueError(f"unknown or malformed value {list(value)}")
    return value


def _as_dict(pairs: list[Any]) -> dict[Any, Any]:
    try:
        return dict(pairs)
    except TypeError as error:  # an item that is not a pair, or an unhashable key
        raise ValueError(str(error)) from error
