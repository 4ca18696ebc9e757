"""Weka's ARFF: declared attributes, then dense rows or sparse ones: `{index value, ...}`."""

import re
from collections.abc import Iterator
from itertools import islice

import pyarrow as pa

from gradwood.runtime.errors import GradwoodError
from gradwood.tables.readers.base import FileReader, ReadRequest, RowBatch
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import Arrow, texts
from gradwood.tables.values.names import clean_names

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.IGNORECASE)
_VALUE = re.compile(rf"((?:{_QUOTED}|[^,])*),")
_NUMERIC = ("numeric", "real", "integer")


class ArffReader(FileReader):
    options_used = ("encoding",)

    def _open(self) -> None:
        declared = []
        for number, line in self._lines():
            if attribute := _ATTRIBUTE.match(line):
                declared.append((_unquoted(attribute[1]), attribute[2]))
            elif line.lower().startswith("@data") and declared:
                self._data_line = number
                break
            elif not line.lower().startswith("@relation"):
                raise self._line_error(number, "is not a plain @attribute")
        else:
            raise GradwoodError(f"{self.name} is an ARFF file with no @data. Copy it again.")
        self.names = clean_names([name for name, _ in declared], self.name)
        self._numeric = [kind.lower().startswith(_NUMERIC) for _, kind in declared]
        self._levels = [
            list(map(_unquoted, _split(kind[1 : kind.rfind("}")]))) if kind[:1] == "{" else None
            for _, kind in declared
        ]

    def batches(self, request: ReadRequest) -> Iterator[RowBatch]:
        lines = (pair for pair in self._lines() if pair[0] > self._data_line)
        parsed = ((number, self._cells(number, line)) for number, line in lines)
        while rows := list(islice(parsed, request.batch_rows)):
            yield RowBatch([self._column(rows, at) for at in request.columns], len(rows))

    def _lines(self) -> Iterator[tuple[int, str]]:
        lines = enumerate(map(str.strip, self._file.lines()), 1)
        return ((number, line) for number, line in lines if line and line[0] != "%")

    def _cells(self, number: int, line: str) -> list[str | None]:
        if line[0] != "{":
            written = _split(line)
            if len(written) != len(self.names):
                raise self._line_error(number, f"does not have {len(self.names)} values")
            return [None if cell == "?" else _unquoted(cell) for cell in written]
        cells: list[str | None] = [levels[0] if levels else "0" for levels in self._levels]
        for entry in filter(None, _split(line[1:].removesuffix("}"))):
            pair = re.fullmatch(r"([0-9]{1,9})\s+(.+)", entry)
            if not pair or int(pair[1]) >= len(cells) or line[-1] != "}":
                raise self._line_error(number, "is not a complete {index value, ...}")
            cells[int(pair[1])] = None if pair[2] == "?" else _unquoted(pair[2])
        return cells

    def _column(self, rows: list[tuple[int, list[str | None]]], at: int) -> Arrow:
        values = texts([cells[at] for _, cells in rows])
        if (levels := self._levels[at]) is not None:
            known = texts(list(dict.fromkeys(levels)))
            indices = pc.index_in(values, known)
            if indices.null_count > values.null_count:
                number = next(n for n, cells in rows if cells[at] not in (None, *levels))
                raise self._line_error(
                    number, f"has a value that {self.names[at]!r} does not declare"
                )
            return pa.DictionaryArray.from_arrays(indices, known)
        try:
            return values.cast(pa.float64()) if self._numeric[at] else values
        except pa.ArrowInvalid:
            return values  # a word among numbers is then dealt with as in a CSV

    def _line_error(self, number: int, fault: str) -> GradwoodError:
        return GradwoodError(
            f"Line {number} of the ARFF file {self.name} {fault}. Fix it, or save it as CSV."
        )


def _split(text: str) -> list[str]:
    return [cell.strip() for cell in _VALUE.findall(text + ",")]


def _unquoted(cell: str) -> str:
    if len(cell) < 2 or cell[0] not in "'\"" or cell[-1] != cell[0]:
        return cell
    escapes = {"n": "\n", "r": "\r", "t": "\t"}
    return re.sub(r"\\(.)", lambda match: escapes.get(match[1], match[1]), cell[1:-1])
