"""Where object code is kept: in caches for this processor, and in the wheel for its family.

A file is named NAME.KEY.WRITABLE.kernel. The key is a digest of the source, the arguments' types
and the target, so code that doesn't fit is never found.
"""

import errno
import hashlib
import logging
import os
import stat
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import atomic_writer
from gradwood.runtime.kernels import targets
from gradwood.runtime.kernels.fingerprint import Source
from gradwood.runtime.kernels.linking import ObjectCode
from gradwood.runtime.kernels.signatures import Signature

SHIPPED = Path(__file__).with_name("shipped")

_LOG = logging.getLogger("gradwood")
_SUFFIX = "kernel"


class Place(NamedTuple):
    folder: Path
    target: str
    in_package: bool = False

    def require_trusted(self) -> None:
        """Whoever can write here can run code as this user, so they must be able to already."""
        if self.in_package or not hasattr(os, "geteuid"):
            return
        status, trusted = self.folder.stat(), (0, os.geteuid(), os.stat(__file__).st_uid)
        if status.st_uid not in trusted or status.st_mode & stat.S_IWOTH:
            raise PermissionError(errno.EACCES, "another user could change them there")


class Store:
    """Finds and keeps kernels. A cache comes before the wheel, since its code may be faster."""

    def __init__(self) -> None:
        self._is_warming_up = self._is_shipping = False
        self._said: set[str] = set()

    def ignore_shipped(self) -> None:
        """From now on, compile for this processor whatever its cache lacks, and save it or fail."""
        self._is_warming_up = True

    def start_shipping(self) -> None:
        """From now on, compile for the processor's family and into the package."""
        if "numba" in sys.modules or any(name.startswith("NUMBA_") for name in os.environ):
            raise RuntimeError("Kernels are shipped from a new process with no NUMBA_ settings.")
        os.environ.update(targets.baseline().numba_settings())
        self._is_shipping = True

    def load(self, source: Source, signature: Signature) -> tuple[ObjectCode, int] | None:
        """Return code that takes these arguments, and the mask of the arrays that it may write."""
        places = list(self._caches(source))
        if not self._is_warming_up and SHIPPED.is_dir() and not _why_shipped_is_unfit():
            places.append(_shipped())
        fingerprint = source.fingerprint()
        for place in places:
            stem = _stem(source, fingerprint, signature, place)
            with suppress(OSError):
                place.require_trusted()
                for name in sorted(n for n in os.listdir(place.folder) if n.startswith(stem)):
                    mask, _, suffix = name.removeprefix(stem).partition(".")
                    fits = suffix == _SUFFIX and not int(mask, 16) & ~signature.writable
                    if fits and (code := _read(place.folder / name)):
                        return code, int(mask, 16)
        return None

    def save(self, source: Source, signature: Signature, code: ObjectCode) -> None:
        """Keep the code in the first cache that can be written to."""
        failures = []
        for place in self._caches(source):
            stem = _stem(source, source.fingerprint(), signature, place)
            try:
                place.folder.mkdir(0o775, parents=True, exist_ok=True)
                place.require_trusted()
                _write(place.folder / f"{stem}{signature.writable:x}.{_SUFFIX}", code)
                return
            except OSError as error:
                if self._is_shipping:
                    raise
                failures.append((place.folder, error.strerror or "it is not allowed"))
        folder, reason = failures[0]
        problem = f"Compiled kernels can't be saved in {folder} ({reason})"
        fix = "Set NUMBA_CACHE_DIR to a folder of your own."
        if self._is_warming_up:
            raise GradwoodError(f"{problem}. {fix}")
        text = f"{problem}, so each run compiles them again. {fix}"
        self._say_once("unsaved", logging.WARNING, text)

    def announce_compiling(self, name: str) -> None:
        """Warn if the wheel's code should have served. Without any, compiling is only a note."""
        level, text = logging.INFO, "Compiling kernels for this machine"
        if not self._is_warming_up and not self._is_shipping and SHIPPED.is_dir():
            reason = _why_shipped_is_unfit() or f"none of them matches {name}"
            level, text = logging.WARNING, f"{text}, in place of the installed ones: {reason}"
        self._say_once("compiling", level, f"{text}. They are cached for later runs.")

    def _say_once(self, topic: str, level: int, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            _LOG.log(level, text)

    def _caches(self, source: Source) -> Iterator[Place]:
        if self._is_shipping:
            yield _shipped()
            return
        target = targets.native_target()
        if chosen := os.environ.get("NUMBA_CACHE_DIR"):
            yield Place(Path(chosen, "gradwood"), target)
            return
        yield Place(Path(source.file).with_name("__pycache__"), target, in_package=True)
        # For a user with no home, "~" would name a folder in the working one.
        if (home := _user_cache()).is_absolute():
            yield Place(home / "gradwood", target)


def _shipped() -> Place:
    return Place(SHIPPED / targets.platform_name(), str(tuple(targets.baseline())), in_package=True)


def _why_shipped_is_unfit() -> str | None:
    if targets.checks_bounds():
        return "NUMBA_BOUNDSCHECK is set"
    if not (SHIPPED / targets.platform_name()).is_dir():
        return "they were built for another platform"
    return targets.why_not_baseline()


def _user_cache() -> Path:
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    chosen = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME")
    return Path(chosen or os.path.expanduser(usual))


def _stem(source: Source, fingerprint: str, signature: Signature, place: Place) -> str:
    key = f"{fingerprint} {signature.text} {place.target}"
    name = source.py_func.__qualname__.replace("<locals>.", "")
    return f"{name}.{hashlib.sha256(key.encode()).hexdigest()[:24]}."


def _write(path: Path, code: ObjectCode) -> None:
    content = " ".join(code.imports).encode() + b"\n" + code.content
    with atomic_writer(path) as stream:
        stream.write(content + _checksum(path, content))


def _read(path: Path) -> ObjectCode | None:
    """A crash may leave a file short or with zeros in it, and its machine code would be run."""
    stored = path.read_bytes()
    content, checksum = stored[:-4], stored[-4:]
    if checksum != _checksum(path, content):
        return None
    imports, _, code = content.partition(b"\n")
    return ObjectCode(code, imports.decode().split())


def _checksum(path: Path, content: bytes) -> bytes:
    return zlib.crc32(path.name.encode() + content).to_bytes(4)


STORE = Store()
