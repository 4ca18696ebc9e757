"""Telling identifiers and free text, which a model can only memorise, from useful columns."""

import re

import numpy as np
import pyarrow.compute as pc

from gradwood.runtime.arrays import Array
from gradwood.tables.cells import Arrow
from gradwood.tables.names import fold, words_in

IDENTIFIER = "is an identifier"
FREE_TEXT = "is free text"

_FEWEST_ROWS = 20  # in fewer, any column may be distinct by chance
_ID_WORDS = {"id", "uid", "uuid", "guid", "rowid", "userid", "customerid", "passengerid", "pid"}
_CODE_WORDS = {"key", "no", "nr", "number", "code", "serial", "phone"}
_SERIAL_WORDS = _CODE_WORDS | {
    *("index", "idx", "row", "rownames", "rownum", "num", "record", "case", "obs", "instant"),
    *("order", "column", "seq", "sno"),
}
# Whole names. Among other words, as in "account balance", these say nothing.
_CODE_NAME = re.compile(r"\w+(?<![ab])id|account|customer|client|employee|invoice|patient|ticket")
_PROSE_WORDS = {"comment", "comments", "note", "notes", "remark", "remarks"}


def why_text_is_useless(name: str, levels: Arrow, n_values: int) -> str:
    """Return why a column with these distinct texts in `n_values` cells is no category, or ""."""
    words, share = words_in(name), len(levels) / n_values
    spaces = pc.mean(pc.count_substring(levels[:2000], " ")).as_py()
    if spaces >= 3 and (words & _PROSE_WORDS or (share > 0.5 and n_values >= _FEWEST_ROWS)):
        return FREE_TEXT
    if words & _ID_WORDS and share > (0.5 if n_values >= _FEWEST_ROWS else 0.99):
        return IDENTIFIER
    return IDENTIFIER if share > 0.9 and n_values >= _FEWEST_ROWS else ""


def numbers_identify(name: str, values: Array) -> bool:
    """Tell whether whole numbers name the rows. Their values alone never show it: a price may
    differ in every row, and a day may count them."""
    words = words_in(name)
    if words & _ID_WORDS or re.fullmatch(r"Unnamed: \d+", name):
        return len(np.unique(values)) >= 0.95 * len(values)
    coded = words & _CODE_WORDS or _CODE_NAME.fullmatch(fold(name))
    numbered = coded or words & _SERIAL_WORDS or name == "#"
    if len(values) < _FEWEST_ROWS or not numbered or "of" in words:  # "number of" is a count
        return False
    low, high = values.min(), values.max()
    row_numbers = high - low < 2 * len(values)  # even after some rows are dropped
    long_codes = low >= 1e5 and len(f"{low:.0f}") == len(f"{high:.0f}") and coded
    return bool(row_numbers or long_codes) and len(np.unique(values)) == len(values)


def counts_rows(values: Array) -> bool:
    """Tell whether whole numbers go up by one from row to row."""
    spans = len(values) >= _FEWEST_ROWS and values[-1] - values[0] == len(values) - 1
    return bool(spans and (np.diff(values) == 1).all())
