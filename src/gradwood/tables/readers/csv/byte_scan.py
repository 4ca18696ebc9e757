"""One quick pass over a CSV's bytes, for the spellings that DuckDB would parse too leniently."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gradwood.tables.files.input_file import InputFile
from gradwood.tables.values.arrow import matches

_OVERLAP = 64  # bytes, so that no number is missed between two blocks
_GROUPED = r"(?:^|[^\w.])[\d.eE]*\d_\d[\d_.eE]*(?:\W|$)"


class ByteScan(NamedTuple):
    has_lenient_numbers: bool  # such as 1_000 and +-1, which DuckDB takes for 1000 and -1
    quoted_na: bool


def scan_bytes(file: InputFile) -> ByteScan:
    has_lenient_numbers = quoted_na = False
    before = b""
    for block in file.blocks():
        for text in (before + block[:_OVERLAP], block):
            has_lenient_numbers = has_lenient_numbers or _has_lenient_number(text)
            quoted_na = quoted_na or (b'"' in text and b'"NA"' in text)
        before = block[-_OVERLAP:]
    return ByteScan(has_lenient_numbers, quoted_na)


def _has_lenient_number(text: bytes) -> bool:
    """The tests go from the quickest to the most exact."""
    if b"+" in text and b"+-" in text:
        return True
    if b"_" not in text:
        return False
    codes = np.frombuffer(text, np.uint8)
    marks = np.flatnonzero(codes[1:-1] == ord("_"))
    between_digits = (codes[marks] - ord("0") < 10) & (codes[marks + 2] - ord("0") < 10)
    return bool(between_digits.any() and matches(pa.array([text]), _GROUPED)[0])
