"""A list of entries: as a table, as JSON Lines, and where it differs from another."""

import json
import logging
import math
import os
import shutil
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from gradwood.debug.record.entries import IntermediateValue
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath, atomic_writer, is_stream, locked
from gradwood.runtime.naming import free_name

_VERSION = 1
STATISTICS = ("min", "max", "mean")


@dataclass
class _LineHeader:
    version: int
    dropped_before: int = 0


class Log(list[IntermediateValue]):
    """Entries in order. `dropped` of them were left out, just before index `dropped_at`."""

    def __init__(
        self, entries: Iterable[IntermediateValue] = (), dropped: int = 0, dropped_at: int = 0
    ) -> None:
        super().__init__(entries)
        self.dropped = dropped
        self.dropped_at = dropped_at

    def __str__(self) -> str:
        cells = [_cells(entry) for entry in self]
        if not cells:
            return "The log is empty."
        names = [name for name in cells[0] if any(row[name] for row in cells)]
        rows = [names, *([row[name] for name in names] for row in cells)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if self.dropped:
            gap = f"... {self.dropped} entries dropped before step {self[self.dropped_at].step}"
            lines.insert(1 + self.dropped_at, gap)
        return "\n".join(lines)

    def write_jsonl(self, path: StrPath) -> None:
        """Write one JSON object for each entry. NaN and Inf become "nan", "inf" and "-inf".

        Whatever else the file held is kept beside it, as `log-2.jsonl` for `log.jsonl`.
        """
        lines = []
        for index, entry in enumerate(self):
            record = {"version": _VERSION, **asdict(entry)}
            for key in STATISTICS:
                if not math.isfinite(record[key]):
                    record[key] = str(record[key])
            if self.dropped and index == self.dropped_at:
                record["dropped_before"] = self.dropped
            lines.append(json.dumps(record).encode() + b"\n")
        content, path = b"".join(lines), Path(path)
        with locked(path.parent):
            if path.exists() and not is_stream(path) and not _is_start_of(path, content):
                shutil.copy2(path, kept := free_name(path))
                logging.getLogger("gradwood").warning(f"What {path} held is kept as {kept}.")
            with atomic_writer(path) as stream:
                stream.write(content)

    @classmethod
    def read_jsonl(cls, path: StrPath) -> Self:
        """Read what `write_jsonl` wrote."""
        import msgspec

        log = cls()
        for index, line in enumerate(Path(path).read_bytes().splitlines()):
            try:
                record = json.loads(line)
                header = msgspec.convert(record, _LineHeader)
                if header.version > _VERSION:
                    raise ValueError("a newer gradwood wrote it; upgrade to read it")
                if header.dropped_before:
                    log.dropped, log.dropped_at = header.dropped_before, index
                log.append(msgspec.convert(record, IntermediateValue, strict=False))  # reads "nan"
            except (RecursionError, ValueError) as error:
                raise GradwoodError(
                    f"Line {index + 1} of {os.fspath(path)} is not an entry of a debugger's log "
                    f"({error}). Write the file with log.write_jsonl(path)."
                ) from error
        return log


def _is_start_of(path: Path, content: bytes) -> bool:
    return path.stat().st_size <= len(content) and content.startswith(path.read_bytes())


def _cells(entry: IntermediateValue) -> dict[str, str]:
    return {
        "step": str(entry.step),
        "round": "" if entry.round is None else str(entry.round),
        "phase": entry.phase or "",
        "operation": entry.operation,
        "shape": str(list(entry.shape)),
        **{key: f"{getattr(entry, key):.4g}" for key in STATISTICS},
        "holds": ("NaN " * entry.has_nan + "Inf" * entry.has_inf).strip(),
        "module": entry.module or "",
        "line": f"{os.path.basename(entry.filename)}:{entry.lineno}" if entry.filename else "",
    }


@dataclass(frozen=True)
class Divergence:
    """The first entries that differ, and in which field. An entry is None if its log ended."""

    step: int
    operation: str
    field: str
    a: IntermediateValue | None
    b: IntermediateValue | None

    def __str__(self) -> str:
        sides = [
            f"  {name}: {entry.operation}, {entry.statistics()}" if entry else f"  {name}: ended"
            for name, entry in (("a", self.a), ("b", self.b))
        ]
        entry = self.a or self.b
        module = f", in module {entry.module}" if entry and entry.module else ""
        return "\n".join([f"The logs differ in {self.field} at step {self.step}{module}.", *sides])
