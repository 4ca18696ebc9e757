"""Compressed files and zip archives, and the limit on how far any file may expand."""

import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa

from gradwood.runtime.errors import GradwoodError
from gradwood.tables.values.wording import listed

MAX_EXPANDED_BYTES, MAX_EXPANSION = 500_000_000, 500  # a file may pass either, but not both

_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](?:1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\0",
    "zstd": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18",
    "lz4": rb"\x04\x22\x4d\x18",
    "zip": rb"PK(?:\x03\x04|\x05\x06)",
}
_DAMAGE = EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException
_WORKBOOK_MEMBER = re.compile(r"xl[/\\]workbook\.(?:xml|bin)|content\.xml", re.IGNORECASE)
_JUNK_FILE = re.compile(r"(?:^|/)(?:__MACOSX/|\.[^./]|Thumbs\.db$|desktop\.ini$)|/$")
_DOCUMENT = re.compile(r"(?:^|/)(?:read_?me|licen[cs]e)[^/]*$|\.(?:md|pdf|names)$", re.IGNORECASE)


def detect_compression(head: bytes) -> str:
    """Return the compression that the first bytes show, or ""."""
    return next((name for name, start in _SIGNATURES.items() if re.match(start, head)), "")


def check_expansion(name: str, stored: int, expanded: float, fix: str) -> None:
    if expanded > max(MAX_EXPANDED_BYTES, MAX_EXPANSION * stored):
        raise GradwoodError(
            f"{name} expands past the limit of {MAX_EXPANDED_BYTES // 10**6} MB, or "
            f"{MAX_EXPANSION} times its size if that is more. If it is meant to, {fix}."
        )


@contextmanager
def reporting_damage(name: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise GradwoodError(f"{name} is cut off or damaged ({error}). Copy it again.") from error
    except RuntimeError as error:  # how zipfile refuses a password or an unknown method
        raise GradwoodError(
            f"{name} has a password, or is compressed by a method that cannot be read. Unpack it."
        ) from error


def table_in_zip(stored: IO[bytes], name: str) -> str | None:
    """Return the member that is the table, or None if the archive is itself a workbook."""
    with reporting_damage(name), zipfile.ZipFile(stored) as archive:
        members = archive.namelist()
    if any(map(_WORKBOOK_MEMBER.fullmatch, members)):
        return None
    members = [member for member in members if not _JUNK_FILE.search(member)]
    tables = [member for member in members if not _DOCUMENT.search(member)] or members
    if len(tables) != 1:
        raise GradwoodError(
            f"{name} is a zip archive of {len(tables):,} files, {listed(tables)}. Unpack it, and "
            "name the table to read."
            if tables
            else f"{name} is an empty zip archive."
        )
    return tables[0]


def unpack(
    stored: IO[bytes], compression: str, member: str, name: str, size: int
) -> Iterator[bytes]:
    """Yield the contents in blocks. Checksums are checked on the way, the last at the end."""
    with reporting_damage(name), _decompressor(stored, compression, member) as stream:
        total = 0
        while block := stream.read(size):
            total += len(block)
            check_expansion(name, stored.tell(), total, "unpack it first")
            yield block
        if compression == "xz" and stored.read(1):  # lzma takes a damaged later stream for the end
            raise EOFError("only its first part can be unpacked")


def _decompressor(stored: IO[bytes], compression: str, member: str) -> Any:
    if compression == "zip":
        return zipfile.ZipFile(stored).open(member)
    if compression in ("gzip", "xz"):
        return gzip.open(stored) if compression == "gzip" else lzma.open(stored)
    return pa.CompressedInputStream(stored, compression)
