"""Telling identifiers and free text, which a model can only memorise, from useful columns."""

import re
from collections.abc import Callable

import pyarrow.compute as pc

from gradwood.tables.store.distinct_count import Tally
from gradwood.tables.values.arrow import Arrow
from gradwood.tables.values.names import fold, words_in

IDENTIFIER = "is an identifier"
FREE_TEXT = "is free text"

MIN_ROWS = 20  # in fewer, any column may be distinct by chance
_ID_WORDS = {"id", "uid", "uuid", "guid", "rowid", "userid", "customerid", "passengerid", "pid"}
_CODE_WORDS = {"key", "no", "nr", "number", "code", "serial", "phone"}
_SERIAL_WORDS = _CODE_WORDS | {
    *("index", "idx", "row", "rownames", "rownum", "num", "record", "case", "obs", "instant"),
    *("order", "column", "seq", "sno"),
}
# Whole names. Among other words, as in "account balance", these say nothing.
_CODE_NAME = re.compile(r"\w+(?<![ab])id|account|customer|client|employee|invoice|patient|ticket")
_TIME_WORDS = {
    *("t", "time", "timestamp", "step", "period", "hour", "day", "date", "week", "month"),
    *("quarter", "year"),
}
_PROSE_WORDS = {"comment", "comments", "note", "notes", "remark", "remarks"}


def why_text_is_useless(name: str, levels: Arrow, share: float, n_values: int) -> str:
    """Return why a column is no category, or "", given its first texts and how many differ."""
    words = words_in(name)
    spaces = pc.mean(pc.count_substring(levels[:2000], " ")).as_py()
    if spaces >= 3 and (words & _PROSE_WORDS or (share > 0.5 and n_values >= MIN_ROWS)):
        return FREE_TEXT
    if words & _ID_WORDS and share > (0.5 if n_values >= MIN_ROWS else 0.99):
        return IDENTIFIER
    return IDENTIFIER if share > 0.9 and n_values >= MIN_ROWS else ""


def is_saved_index(name: str, names: list[str]) -> bool:
    """Tell whether a column is named as a data frame's nameless index is, once it is saved."""
    if name == "column0":
        return names[0] == name and "column1" not in names
    return bool(re.fullmatch(r"Unnamed: 0(?:\.\d+)?|\.\.\.1|level_0", name))


def is_named_for_codes(name: str) -> bool:
    return bool(words_in(name) & (_ID_WORDS | _CODE_WORDS) or _CODE_NAME.fullmatch(fold(name)))


def is_named_for_time(name: str) -> bool:
    return bool({word.removesuffix("s") for word in words_in(name)} & _TIME_WORDS)


def numbers_identify(
    name: str, n_values: int, low: float, high: float, tally: Callable[[], Tally]
) -> bool:
    """Tell whether whole numbers name the rows. Their values alone never show it: a price may
    differ in every row, and a day may count them."""
    words = words_in(name)
    if words & _ID_WORDS or re.fullmatch(r"Unnamed: \d+", name):
        return tally().different >= 0.95 * n_values
    coded = words & _CODE_WORDS or _CODE_NAME.fullmatch(fold(name))
    numbered = coded or words & _SERIAL_WORDS or name == "#"
    if n_values < MIN_ROWS or not numbered or "of" in words:  # "number of" is a count
        return False
    # A name such as "idx" says so even of a small sample of the rows.
    row_numbers = high - low < 2 * n_values or words <= _SERIAL_WORDS - {"column"}
    long_codes = low >= 1e5 and len(f"{low:.0f}") == len(f"{high:.0f}") and coded
    return bool(row_numbers or long_codes) and not tally().repeated.any()
