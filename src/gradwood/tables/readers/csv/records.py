"""Dividing lines of text into records and fields."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import NamedTuple

from gradwood.runtime.errors import GradwoodError
from gradwood.tables.files.input_file import MAX_LINE_BYTES

_WORD = re.compile(r'"((?:[^"\\]|""|\\.)*)"(?!\S)|(\S+)', re.ASCII)
_END = "\0"  # a line put after the last, which only an unclosed quote can swallow


class Record(NamedTuple):
    line: int  # where it starts, from 1
    last_line: int
    cells: list[str]
    written: list[str]  # its raw lines


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    padded: bool = False  # whether any run of spaces and tabs is one delimiter
    starts: tuple[int, ...] = ()  # where each column starts in a line, if they are aligned

    def records(
        self, lines: Iterable[str], skip: int, name: str, to_end: bool = False
    ) -> Iterator[Record]:
        """Yield the records after the first `skip` lines, empty ones too.

        If the lines run `to_end` of the file, a quote that is left open is an error.
        """
        if self.padded:
            for number, line in enumerate(islice(lines, skip, None), skip + 1):
                yield Record(number, number, self._aligned(line) or words(line), [line])
            return
        written: list[str] = []

        def tracked() -> Iterator[str]:
            for line in chain(islice(lines, skip, None), [_END] * to_end):
                written.append(line)
                yield line

        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
        padding = self.delimiter != " "
        number = skip + 1
        try:
            for cells in csv.reader(tracked(), delimiter=self.delimiter, skipinitialspace=padding):
                if cells == [_END]:
                    return
                # An unclosed quote swallows lines as far as the next quote, which then looks stray.
                if to_end and len(written) > 1:
                    next(csv.reader(written, delimiter=self.delimiter, strict=True))
                yield Record(number, number + len(written) - 1, cells, written)
                number, written = number + len(written), []
        except csv.Error as error:
            raise GradwoodError(
                f'Line {number} of {name} opens a quote (") that is not closed where its value '
                'ends. Close it, and write a quote inside a value as "".'
            ) from error

    def quoted(self, record: Record) -> list[bool]:
        """Return which of a record's fields were written between quotes."""
        text = "".join(record.written)
        if '"' not in text:
            return [False] * len(record.cells)
        if self.padded:
            return [match[1] is not None for match in _WORD.finditer(text)]
        mark, spaces = re.escape(self.delimiter), " *" * (self.delimiter != " ")
        field = rf'{mark}(?:{spaces}(")(?:[^"]|"")*"?)?[^{mark}]*'
        return list(map(bool, re.findall(field, self.delimiter + text)))

    def _aligned(self, line: str) -> list[str]:
        """Return a line's cells, or none if it is blank or a value crosses between columns."""
        if not self.starts or not line.strip():
            return []
        if any(len(line[at - 1 : at + 1].strip()) > 1 for at in self.starts[1:]):
            return []
        return [line[start:stop].strip() for start, stop in pairwise([*self.starts, len(line)])]


def words(line: str) -> list[str]:
    """Divide a line at runs of spaces and tabs. R writes a quote inside quotes as \\"."""
    return [bare or re.sub(r'[\\"]"', '"', text) for text, bare in _WORD.findall(line)]
