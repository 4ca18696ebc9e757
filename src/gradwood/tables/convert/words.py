"""Words among numbers or dates: whether they are gaps, or show that the column is text."""

from collections.abc import Callable
from dataclasses import replace

from gradwood.runtime.arrays import Array
from gradwood.tables.schema.categories import MAX_CATEGORIES
from gradwood.tables.schema.column import Column
from gradwood.tables.store import distinct_count
from gradwood.tables.store.column_scan import Scan
from gradwood.tables.values import numbers
from gradwood.tables.values.arrow import Arrow, Cells, matches
from gradwood.tables.values.wording import counted, listed

MAX_WORDS = 10  # different words that a column of numbers or dates may hold
_MAX_SLIPS = 1000  # the same, if its values are too varied to be categories

#: Chooses among a piece's distinct cells.
Chooser = Callable[[Cells], Array]


def text_of(cells: Cells) -> Arrow:
    return cells.distinct.text


def are_mostly(scan: Scan, is_value: Chooser, noun: str) -> tuple[bool, list[str]]:
    """Tell whether these texts are the column's values, and any others stand for missing."""

    def is_word(cells: Cells) -> Array:
        return ~is_value(cells) & ~cells.view(numbers.no_values)

    if (found := scan.first(is_word)) is None:
        return scan.any(is_value), []
    in_values, in_words = scan.count(is_value), scan.count(is_word)
    if in_words > in_values:
        return False, []
    words = scan.distinct(lambda cells: text_of(cells).filter(is_word(cells)), _MAX_SLIPS + 1)
    n_distinct = scan.tally(
        lambda it: distinct_count.of_text(text_of(it).filter(is_value(it)))
    ).different
    if in_words <= 0.05 * in_values and n_distinct > 2 * MAX_WORDS:  # slips in typing
        most_words = _MAX_SLIPS if 2 * n_distinct > in_values else MAX_WORDS
    elif n_distinct > MAX_WORDS:  # such as "unknown"
        like_levels = noun == "numbers" and matches(words, r"\d").any()  # A7 or 10+
        most_words = 0 if like_levels else MAX_WORDS
    else:
        most_words = 0
    if len(words) <= most_words:
        return True, []
    if in_words > 0.1 * in_values and n_distinct <= 2 * MAX_WORDS:
        return False, []
    return False, [
        f"Column {scan.name!r} is taken as text, though it is mostly {noun}: it has something "
        f"else in {counted(in_words, 'row')} (first on {scan.where(found)}). Empty such cells to "
        f"have it read as {noun}."
    ]


def with_words(
    column: Column, scan: Scan, is_word: Chooser, noun: str, min_rows: int
) -> tuple[Column, list[str]]:
    """Record the words that count as missing. A rare one may be a name, and is not kept."""
    if (found := scan.first(is_word)) is None:
        return column, []
    words = scan.distinct(lambda it: text_of(it).filter(is_word(it)), MAX_CATEGORIES).sort()
    counts = scan.count_each(text_of, words)
    kept = (counts >= min_rows) | matches(words, numbers.GAP_MARK)
    known, strays = words.filter(kept).to_pylist(), not kept.all()
    shown = [listed(known)] * bool(known) + ["other text"] * strays
    return replace(column, missing_words=tuple(known), stray_words=strays), [
        f"Column {scan.name!r} holds {noun}, so {' and '.join(shown)} in "
        f"{counted(int(counts.sum()), 'row')} (first on {scan.where(found)}) counts as missing; "
        "--categorical reads it as categories."
    ]
