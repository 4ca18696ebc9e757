"""Whether a file that a checkpoint would replace is an earlier one of the same job."""

import pickletools
from contextlib import suppress
from pathlib import Path
from typing import Any

from gradwood.boost.formats.table import decode_model


def same_job(path: Path, content: bytes) -> bool:
    """Return whether both hold a model, with the same features, objective and outputs."""
    with suppress(OSError):
        if path.is_file() and (old := _job_of(path.read_bytes())):
            return old == _job_of(bytes(content))
    return False


def _job_of(content: bytes) -> tuple[Any, ...] | None:
    with suppress(ValueError, StopIteration):
        if content.startswith(b"\x80"):  # a pickle, which is searched for a model but never run
            parts = (part for _, part, _ in pickletools.genops(content))
            content = next(part for part in parts if isinstance(part, bytes) and part[:2] == b"{L")
        model = decode_model(content)
        return model.n_features, model.features.names, model.objective, model.n_outputs
    return None
