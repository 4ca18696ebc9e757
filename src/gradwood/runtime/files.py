"""Atomic files, and the zip container behind models and checkpoints."""

import functools
import glob
import io
import json
import os
import re
import secrets
import signal
import stat
import threading
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, BinaryIO

from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.polling import wait_until

StrPath = str | os.PathLike[str]

MANIFEST = "manifest.json"
_LOCK_SECONDS = 10


@contextmanager
def atomic_writer(path: StrPath) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is complete; on failure `path` is untouched.

    A pipe, a device or a descriptor such as /dev/stdout is appended to instead.
    """
    if is_stream(path):
        with errors_naming(path), open(path, "ab") as stream:
            yield stream
        return
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    with errors_naming(path, partial), _removed_at_end(partial), ExitStack() as in_use:
        # The old file's mode holds from the first byte, in case it is private.
        mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
        opener = functools.partial(os.open, mode=0o666 if mode is None else mode)
        with open(partial, "xb", opener=opener) as stream:
            in_use.enter_context(locked(partial))
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if mode is not None:
            with suppress(PermissionError):  # some file systems have no modes
                partial.chmod(mode)  # the umask may have narrowed it
        os.replace(partial, target)


@contextmanager
def errors_naming(path: StrPath, partial: Path | None = None) -> Iterator[None]:
    """Make a failure to write name the file that the user knows."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename in (None, partial, str(partial)):
            error.filename = os.fspath(path)
        raise


def stamp(path: StrPath) -> tuple[int, int, int] | None:
    """Return what changes when a file is written or replaced, or None if there is none."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def is_stream(path: StrPath) -> bool:
    """Say whether `path` is something other than a file that could be replaced."""
    name = os.path.abspath(path)
    is_descriptor = re.fullmatch(r"/dev/std(out|err)|/(dev|proc/\w+)/fd/\d+", name) is not None
    return is_descriptor or (os.path.exists(name) and not os.path.isfile(name))


@contextmanager
def _removed_at_end(path: Path) -> Iterator[None]:
    """Remove `path` when the block ends, even by a SIGTERM that nobody else handles."""
    owner = os.getpid()

    def terminate(number: int, _: FrameType | None) -> None:
        if os.getpid() == owner:
            path.unlink(missing_ok=True)
        _handle_sigterm(previous)
        signal.raise_signal(number)

    previous = signal.getsignal(signal.SIGTERM)
    is_default = (
        previous == signal.SIG_DFL or getattr(previous, "__code__", None) is terminate.__code__
    )
    if guarded := is_default and threading.current_thread() is threading.main_thread():
        _handle_sigterm(terminate)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        if guarded and signal.getsignal(signal.SIGTERM) is terminate:
            _handle_sigterm(previous)


_handle_sigterm = functools.partial(signal.signal, signal.SIGTERM)


@contextmanager
def locked(path: StrPath, *, wait: bool = True) -> Iterator[bool]:
    """Hold an advisory lock on a file or folder. Yield False if another process has it.

    The wait is bounded, since whoever holds the lock may be waiting for this process.
    """
    with ExitStack() as held:
        is_free = True
        # Windows and some network file systems have no such locks, and go without.
        with suppress(OSError, ImportError):
            import fcntl

            descriptor = os.open(path, os.O_RDONLY)
            held.callback(os.close, descriptor)

            def try_lock() -> bool:
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return False
                held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork may share it
                return True

            is_free = wait_until(try_lock, _LOCK_SECONDS * wait)
        yield is_free


def remove_partials(path: StrPath) -> None:
    """Remove what writers of `path` left behind when they were killed. Live ones hold a lock."""
    target = Path(path).resolve()
    pattern = f".{glob.escape(target.name[:100])}.{'[0-9a-f]' * 8}.partial"
    with suppress(OSError):
        for partial in target.parent.glob(pattern):
            with locked(partial, wait=False) as is_abandoned:
                if is_abandoned:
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


def read_manifest(path: StrPath) -> dict[str, Any]:
    """Return a container's manifest alone, unchecked; an empty one for any other file."""
    with suppress(*_DAMAGE):
        if os.path.isfile(path):
            with zipfile.ZipFile(path) as archive:
                return _parse_manifest(archive.read(MANIFEST))
    return {}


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
        manifest = _parse_manifest(members.pop(MANIFEST))
        stored_kind, version = manifest["format"], int(str(manifest["version"]))
    except _DAMAGE as error:
        raise GradwoodError(
            f"{os.fspath(path)} is not a {kind} file, or is cut off or damaged ({error}). "
            "Copy it again, or write a new one."
        ) from error
    if stored_kind != kind:
        raise GradwoodError(f"{os.fspath(path)} holds a {stored_kind}, not a {kind}.")
    if version > newest_version:
        raise GradwoodError(
            f"{os.fspath(path)} has format version {version}, and this gradwood reads up to "
            f"{newest_version}. Upgrade gradwood to open it."
        )
    return manifest, members


def _parse_manifest(content: bytes) -> dict[str, Any]:
    if not isinstance(manifest := json.loads(content), dict):
        raise ValueError("its manifest is not a JSON object")
    return manifest


#: What zipfile and json raise for bad bytes.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    OSError,
    OverflowError,
    RuntimeError,
    ValueError,
)
