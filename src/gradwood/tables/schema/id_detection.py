"""Telling identifiers and free text, which a model can only memorise, from useful columns."""

import re
from functools import cache

from gradwood.tables.convert.words import MAX_WORDS
from gradwood.tables.schema.column import UnusableColumn
from gradwood.tables.store.column_scan import ColumnScan, RowValues
from gradwood.tables.store.distinct_count import DistinctSketch, of_numbers
from gradwood.tables.store.ranges import NumberSummary, in_float32_range
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import Arrow
from gradwood.tables.values.names import fold, words_in

_IDENTIFIER = "it is an identifier"
_MIN_ROWS = 20  # in fewer, any column may be distinct by chance
_ID_WORDS = {"id", "uid", "uuid", "guid", "rowid", "userid", "customerid", "passengerid", "pid"}
_CODE_WORDS = {"key", "no", "nr", "number", "code", "serial", "phone"}
_SERIAL_WORDS = _CODE_WORDS | {
    *("index", "idx", "row", "rownames", "rownum", "num", "record", "case", "obs", "instant"),
    *("order", "column", "seq", "sno"),
}
# Matched against the entire name. Among other words, as in "account balance", these say nothing.
_CODE_NAME = re.compile(r"\w+(?<![ab])id|account|customer|client|employee|invoice|patient|ticket")
_TIME_WORDS = {
    *("t", "time", "timestamp", "step", "period", "hour", "day", "date", "week", "month"),
    *("quarter", "year"),
}
_PROSE_WORDS = {"comment", "comments", "note", "notes", "remark", "remarks"}


def check_text(name: str, levels: Arrow, distinct_share: float, n_values: int) -> None:
    """Raise `UnusableColumn` for free text or an identifier, given its first distinct texts."""
    words, is_long = words_in(name), n_values >= _MIN_ROWS
    spaces = pc.mean(pc.count_substring(levels[:2000], " ")).as_py()
    if spaces >= 3 and (words & _PROSE_WORDS or (distinct_share > 0.5 and is_long)):
        raise UnusableColumn("it is free text")
    is_named = words & _ID_WORDS and distinct_share > (0.5 if is_long else 0.99)
    if is_named or (distinct_share > 0.9 and is_long):
        raise UnusableColumn(_IDENTIFIER)


def check_integers(scan: ColumnScan, read: RowValues, summary: NumberSummary, index: bool) -> None:
    """Raise `UnusableColumn` for integers that name the rows. `index`: it is a pandas index.

    Their values alone never show it: a price may differ in every row, and a day may count them.
    """
    n_values = summary.n_values

    @cache
    def sketch() -> DistinctSketch:
        return scan.sketch(lambda cells: of_numbers(in_float32_range(read(cells))))

    if not (summary.integral and summary.low < summary.high):
        return
    is_saved_index = _is_saved_index(scan.name, scan.source.names) and summary.low >= 0
    is_named_id = words_in(scan.name) & _ID_WORDS or re.fullmatch(r"Unnamed: \d+", scan.name)
    is_index = index and not _is_named_for_time(scan.name)
    if (
        (is_saved_index and sketch().n_distinct > min(MAX_WORDS, n_values - 1))
        or (is_named_id and sketch().n_distinct >= 0.95 * n_values)
        or ((is_index or _looks_serial(scan.name, summary)) and not sketch().repeated.any())
    ):
        raise UnusableColumn(_IDENTIFIER)


def may_number_rows(name: str, summary: NumberSummary) -> bool:
    return summary.consecutive and summary.n_values >= _MIN_ROWS and not _is_named_for_time(name)


def is_named_for_codes(name: str) -> bool:
    return bool(words_in(name) & (_ID_WORDS | _CODE_WORDS) or _CODE_NAME.fullmatch(fold(name)))


def _is_named_for_time(name: str) -> bool:
    return bool({word.removesuffix("s") for word in words_in(name)} & _TIME_WORDS)


def _is_saved_index(name: str, names: list[str]) -> bool:
    """Tell whether a column is named as a data frame's nameless index is, once it is saved."""
    if name == "column0":
        return names[0] == name and "column1" not in names
    return bool(re.fullmatch(r"Unnamed: 0(?:\.\d+)?|\.\.\.1|level_0", name))


def _looks_serial(name: str, summary: NumberSummary) -> bool:
    """Tell whether the name and range are those of row numbers, or of codes of one length."""
    words, low, high = words_in(name), summary.low, summary.high
    coded = is_named_for_codes(name)
    numbered = coded or words & _SERIAL_WORDS or name == "#"
    if summary.n_values < _MIN_ROWS or not numbered or "of" in words:  # "number of" is a count
        return False
    # A name such as "idx" says so even of a small sample of the rows.
    row_numbers = high - low < 2 * summary.n_values or words <= _SERIAL_WORDS - {"column"}
    return row_numbers or (coded and low >= 1e5 and len(f"{low:.0f}") == len(f"{high:.0f}"))
