"""LibSVM text: `label[:weight] [qid:query] index:value ... [# comment]` on each line."""

import codecs
import os
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath
from gradwood.tables.files.input_file import InputFile
from gradwood.tables.readers.base import FileReader, ReadRequest, RowBatch
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import Arrow, flags, floats, matches
from gradwood.tables.values.wording import quoted

_BLOCK = 1 << 22  # bytes parsed at a time
_NUMBER = r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|(?i:nan|inf))"
_LABEL = rf"{_NUMBER}(?::{_NUMBER})?"
_LINE = rf"^{_LABEL}(?:\s+qid:\d{{1,18}})?(?:\s+\d{{1,9}}:{_NUMBER})*$"


class LibSvmData(NamedTuple):
    """Indices are as written, so a file that counts from 1 has an empty column 0."""

    cells: SparseRows
    labels: Array  # (n_rows,) float64
    weights: Array | None  # (n_rows,) float64
    queries: Array | None  # (n_rows,) int64


def read_libsvm(path: StrPath) -> LibSvmData:
    """Read a whole file, which may be compressed."""
    file = InputFile.at(path, os.fspath(path))
    with file.watched():
        blocks = list(_blocks(file, weighted=True))
    if not blocks:
        raise GradwoodError(f"{file.name} is empty.")
    labels, weights, queries = (
        np.concatenate(arrays) for arrays in zip(*(block[1:] for block in blocks), strict=True)
    )
    if (queries < 0).any() and (queries >= 0).any():
        where = _where(file, int(np.argmax(queries < 0)))
        raise GradwoodError(f"There is no qid: on {where}, though other lines have one.")
    return LibSvmData(
        SparseRows.stack([block.cells for block in blocks]),
        labels,
        None if np.isnan(weights).all() else np.nan_to_num(weights, nan=1.0),
        queries if queries[0] >= 0 else None,
    )


def looks_like_libsvm(head: bytes) -> bool:
    """Tell whether a file's first line of data begins with a label and an index:value pair."""
    text = head.decode("utf-8-sig", "replace")
    lines = [content for line in text.splitlines()[:50] if (content := _content(line))]
    start = re.compile(rf"(?:{_LABEL}\s+)?(?:qid|\d+):{_NUMBER}(?:\s|$)")
    with_features = [line for line in lines if not re.fullmatch(_NUMBER, line)]
    return bool(with_features and start.match(with_features[0]))


class LibSvmReader(FileReader):
    """The columns are `label`, and `qid` if the first line has one.

    A file for scoring may have no labels, so a leading `3:1` is a feature here, not a weight.
    """

    default_target = "label"
    named = False
    sparse = True
    options_used = ("encoding", "header")

    def _open(self) -> None:
        first = next(_blocks(self._file, size=1 << 12))
        self.names = ["label", "qid"] if first.queries[0] >= 0 else ["label"]

    def where(self, row: int) -> str:
        return _where(self._file, row)

    def batches(self, request: ReadRequest) -> Iterator[RowBatch]:
        for block in _blocks(self._file):
            columns = pa.array(block.labels), pa.array(block.queries, mask=block.queries < 0)
            yield RowBatch([columns[at] for at in request.columns], len(block.labels), block.cells)


class _Block(NamedTuple):
    cells: SparseRows
    labels: Array
    weights: Array  # NaN where absent
    queries: Array  # -1 where absent


def _content(line: str) -> str:
    return line.partition("#")[0].strip()


def _where(file: InputFile, row: int) -> str:
    with file.open() as stream:
        lines = enumerate(codecs.iterdecode(stream, "utf-8-sig", "replace"), 1)
        numbers = (number for number, line in lines if _content(line))
        return f"line {next(islice(numbers, row, None))} of {file.name}"


def _blocks(file: InputFile, weighted: bool = False, size: int = _BLOCK) -> Iterator[_Block]:
    first_line = 1
    with file.open() as stream:
        while block := stream.read(size) + stream.readline():
            # Only comments can hold anything but ASCII.
            lines = pc.split_pattern(pa.array([block.decode("utf-8-sig", "replace")]), "\n").values
            if b"#" in block:
                lines = pc.replace_substring_regex(lines, "#.*", "")
            lines = pc.ascii_trim_whitespace(lines)
            if not weighted:
                lines = pc.replace_substring_regex(lines, r"^((?:qid|\d+):)", r"nan \1")
            kept = np.flatnonzero(flags(pc.not_equal(lines, "")))
            if len(kept):
                yield _parse(lines.take(kept), first_line + kept, file.name)
            first_line += len(lines) - 1


def _parse(lines: Arrow, numbers: Array, name: str) -> _Block:
    """Parse lines that are not empty, given their numbers in the file."""
    n_rows = len(lines)
    if not (valid := matches(lines, _LINE)).all():
        row = int(np.argmin(valid))
        raise GradwoodError(
            f"Line {numbers[row]} of {name} is not LibSVM (label index:value ...): "
            f"{quoted(_first_bad_token(lines[row].as_py()))} does not fit."
        )
    tokens = pc.ascii_split_whitespace(lines)
    firsts = tokens.offsets.to_numpy()[:-1]
    pairs = pc.split_pattern(tokens.values, ":")
    fields, offsets = pairs.values, pairs.offsets.to_numpy()

    labels = floats(fields.take(offsets[firsts]))
    weights = np.full(n_rows, np.nan)
    weighted = offsets[firsts + 1] - offsets[firsts] == 2
    weights[weighted] = floats(fields.take(offsets[firsts[weighted]] + 1))
    queries = np.full(n_rows, -1, np.int64)
    queried = flags(pc.match_substring(lines, "qid:"))
    queries[queried] = fields.take(offsets[firsts[queried] + 1] + 1).cast(pa.int64()).to_numpy()

    is_entry = np.ones(len(pairs), bool)
    is_entry[firsts] = is_entry[firsts[queried] + 1] = False
    entries = offsets[:-1][is_entry]
    columns = fields.take(entries).cast(pa.int32()).to_numpy()
    values = fields.take(entries + 1).cast(pa.float32()).to_numpy()
    lengths = np.diff(tokens.offsets.to_numpy()) - 1 - queried

    keys = np.repeat(np.arange(n_rows, dtype=np.int64) << 32, lengths) + columns
    if (np.diff(keys) <= 0).any():
        order = np.argsort(keys, kind="stable")
        keys, columns, values = keys[order], columns[order], values[order]
        if len(repeated := np.flatnonzero(np.diff(keys) == 0)):
            raise GradwoodError(
                f"Line {numbers[keys[repeated[0]] >> 32]} of {name} has index "
                f"{columns[repeated[0]]} twice. Keep one of them."
            )
    cells = SparseRows.from_lengths(lengths, columns, values, int(columns.max(initial=-1)) + 1)
    return _Block(cells, labels, weights, queries)


def _first_bad_token(line: str) -> str:
    label, *rest = line.split() or [line]
    if not re.fullmatch(_LABEL, label):
        return label
    entry = re.compile(rf"\d{{1,9}}:{_NUMBER}|qid:\d{{1,18}}")
    return next((token for token in rest if not entry.fullmatch(token)), line)
