"""The table of file formats. A new format is a reader in its own file and an entry here.

Magic bytes come before suffixes: standard input has no suffix, and suffixes mislead.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from gradwood.runtime.errors import GradwoodError
from gradwood.tables.files.input_file import InputFile
from gradwood.tables.readers.arff import ArffReader
from gradwood.tables.readers.arrow.feather import FeatherReader
from gradwood.tables.readers.arrow.orc import OrcReader
from gradwood.tables.readers.arrow.parquet import ParquetReader
from gradwood.tables.readers.base import PartReader
from gradwood.tables.readers.csv.reader import CsvReader
from gradwood.tables.readers.excel import SheetReader
from gradwood.tables.readers.jsonl import JsonReader
from gradwood.tables.readers.libsvm import LibSvmReader, looks_like_libsvm
from gradwood.tables.readers.npy import open_npy
from gradwood.tables.readers.stat_files import StatReader
from gradwood.tables.readers.unsupported import refuse_unsupported
from gradwood.tables.values.options import ReadOptions

_HEAD_BYTES = 1 << 16


class TableFormat(NamedTuple):
    reader: Callable[[InputFile, ReadOptions, int], PartReader]  # the int is the threads
    magic: bytes | Callable[[bytes], bool]  # a pattern for the first bytes, or a test of them
    suffixes: tuple[str, ...] = ()
    unless: str = ""  # an option that, if given, marks the file as CSV

    def matches(self, head: bytes) -> bool:
        return self.magic(head) if callable(self.magic) else bool(re.match(self.magic, head, re.S))


BINARY_FORMATS = (
    TableFormat(ParquetReader, rb"PAR1[\0-\x1f]", (".parquet",)),
    TableFormat(FeatherReader, rb"ARROW1\0\0|\xff{4}...\0.\0\0\0"),
    TableFormat(OrcReader, rb"ORC[\0-\x08\x0b\x0c\x0e-\x1f]|ORC.{0,8}\0"),
    TableFormat(SheetReader, rb"PK\x03\x04|\xd0\xcf\x11\xe0"),
    TableFormat(open_npy, rb"\x93NUMPY"),
    TableFormat(
        partial(StatReader, "Stata", "read_dta"), rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01"
    ),
    TableFormat(partial(StatReader, "SPSS", "read_sav"), rb"\$FL[23]@\(#\)"),
    TableFormat(partial(StatReader, "SPSS portable", "read_por"), rb".{40,42}ASCII SPSS PORT FILE"),
    TableFormat(partial(StatReader, "SAS", "read_sas7bdat"), rb"\0{12}\xc2\xea\x81\x60"),
    TableFormat(partial(StatReader, "SAS transport", "read_xport"), rb"HEADER RECORD\*{7}LIB"),
)
_BOM = rb"(?:\xef\xbb\xbf)?"
#: Matched once the file is decoded. Any other text is CSV.
TEXT_FORMATS = (
    TableFormat(ArffReader, _BOM + rb"(?:\s*+%[^\r\n]*+)*+\s*(?i:@relation)\s", unless="skip_rows"),
    TableFormat(JsonReader, _BOM + rb'\s*(?:\[\s*)?\{\s*["}]', (".jsonl", ".ndjson"), "delimiter"),
    TableFormat(LibSvmReader, looks_like_libsvm, unless="delimiter"),
)


def open_file(file: InputFile, options: ReadOptions, threads: int) -> PartReader:
    if not (head := file.head(_HEAD_BYTES)):
        raise GradwoodError(f"{file.name} is empty.")
    if binary := _detect(BINARY_FORMATS, head, file.name):
        return binary.reader(file, options, threads)
    refuse_unsupported(head, file.name, is_text=bool(options.encoding or options.delimiter))
    file = file.decoded(options.encoding)
    allowed = [format for format in TEXT_FORMATS if getattr(options, format.unless, None) is None]
    text = _detect(allowed, file.head(_HEAD_BYTES) if file.encoding else head, file.name)
    return (text.reader if text else CsvReader)(file, options, threads)


def _detect(formats: Sequence[TableFormat], head: bytes, name: str) -> TableFormat | None:
    by_suffix = (format for format in formats if name.lower().endswith(format.suffixes))
    return next((format for format in formats if format.matches(head)), next(by_suffix, None))
