"""Atomic files, and the zip container behind models and checkpoints."""

import glob
import io
import json
import os
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from gradwood.runtime.errors import GradwoodError

StrPath = str | os.PathLike[str]

MANIFEST = "manifest.json"


@contextmanager
def atomic_writer(path: StrPath) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is whole; on failure `path` is untouched."""
    if Path(path).exists() and not Path(path).is_file():  # a pipe or device can't be replaced
        with open(path, "wb") as stream:
            yield stream
        return
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        os.replace(partial, target)
    except OSError as error:
        if error.errno is not None and error.filename in (None, str(partial)):
            error.filename = os.fspath(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(path: StrPath) -> None:
    """Remove what writers of `path` left behind when they were killed."""
    target = Path(path).resolve()
    pattern = f".{glob.escape(target.name[:100])}.{'[0-9a-f]' * 8}.partial"
    with suppress(OSError):
        for partial in target.parent.glob(pattern):
            partial.unlink()


def write_container(
    path: StrPath,
    kind: str,
    version: int,
    manifest: Mapping[str, Any],
    members: Mapping[str, bytes],
) -> None:
    """Write a zip of a versioned manifest and named members. Equal content gives equal bytes."""
    text = json.dumps({"format": kind, "version": version, **manifest}, indent=1)
    with atomic_writer(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, content in {MANIFEST: text.encode(), **members}.items():
            archive.writestr(zipfile.ZipInfo(name), content)


def read_container(
    path: StrPath, kind: str, newest_version: int
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return the manifest and members of a container, after checking its kind and version."""
    content = Path(path).read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            # Members are written uncompressed; a re-zipped file may shrink, but not a hundredfold.
            if sum(entry.file_size for entry in archive.infolist()) > 100 * len(content):
                raise ValueError("it declares far more data than it holds")
            members = {name: archive.read(name) for name in archive.namelist()}
        manifest = json.loads(members.pop(MANIFEST))
        found_kind, version = manifest["format"], int(manifest["version"])
    except _DAMAGE as error:
        raise GradwoodError(
            f"{os.fspath(path)} is not a {kind} file, or is cut off or damaged ({error}). "
            "Copy it again, or write a new one."
        ) from error
    if found_kind != kind:
        raise GradwoodError(f"{os.fspath(path)} holds a {found_kind}, not a {kind}.")
    if version > newest_version:
        raise GradwoodError(
            f"{os.fspath(path)} has format version {version}, and this gradwood reads up to "
            f"{newest_version}. Upgrade gradwood to open it."
        )
    return manifest, members


_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    OSError,
    OverflowError,
    RuntimeError,
    TypeError,
    ValueError,
)
