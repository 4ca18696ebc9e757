"""Words among numbers or dates: whether they stand for missing, or make the column text."""

from collections.abc import Callable

from gradwood.runtime.arrays import Array
from gradwood.tables.store import distinct_count
from gradwood.tables.store.column_scan import CellMask, ColumnScan
from gradwood.tables.values import numbers
from gradwood.tables.values.arrow import RawColumn, matches
from gradwood.tables.values.wording import counted

MAX_WORDS = 10  # distinct words that a column of numbers or dates may hold
_MAX_TYPOS = 1000  # the same, if its values are too varied to be categories


def is_mostly(scan: ColumnScan, is_value: CellMask, noun: str, note: Callable[[str], None]) -> bool:
    """Tell whether the masked cells are the column's values, and any others stand for missing."""

    def is_word(cells: RawColumn) -> Array:
        return ~is_value(cells) & ~cells.view(numbers.no_values)

    if (first := scan.first(is_word)) is None:
        return scan.any(is_value)
    value_rows, word_rows = scan.count(is_value), scan.count(is_word)
    if word_rows > value_rows:
        return False
    words = scan.distinct(_MAX_TYPOS + 1, lambda cells: cells.text.filter(is_word(cells)))
    sketch = scan.sketch(lambda cells: distinct_count.of_text(cells.text.filter(is_value(cells))))
    n_distinct, max_words = sketch.n_distinct, 0
    if word_rows <= 0.05 * value_rows and n_distinct > 2 * MAX_WORDS:  # typing errors
        max_words = _MAX_TYPOS if 2 * n_distinct > value_rows else MAX_WORDS
    elif n_distinct > MAX_WORDS and not (noun == "numbers" and matches(words, r"\d").any()):
        max_words = MAX_WORDS  # such as "unknown", but not levels such as A7 or 10+
    if len(words) > max_words and (word_rows <= 0.1 * value_rows or n_distinct > 2 * MAX_WORDS):
        note(
            f"is taken as text, though it is mostly {noun}: it has something else in "
            f"{counted(word_rows, 'row')} (first on {first.place()}). Empty such cells to have it "
            f"read as {noun}."
        )
    return len(words) <= max_words
