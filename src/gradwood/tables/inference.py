"""Deciding, once, what each column means."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import reduce

import numpy as np
import pyarrow.compute as pc

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables import dates, hashes, identifiers, notation, numbers, reading
from gradwood.tables.categories import MOST_CATEGORIES, infer_categories
from gradwood.tables.cells import Arrow, Cells, floats, matches
from gradwood.tables.column import CONSTANT, EMPTY, ORDER_WORDS, Column
from gradwood.tables.encoding import over_columns
from gradwood.tables.extents import Extent, SparseExtents
from gradwood.tables.scan import Scan
from gradwood.tables.schema import Schema
from gradwood.tables.table import Divided
from gradwood.tables.wording import counted, listed, quoted

#: Gives a value for each row of a piece, or for each of its distinct cells.
Reader = Callable[[Cells], Array]

_MOST_WORDS = 10  # different words that a column of numbers or dates may hold
_MOST_SLIPS = 1000  # the same, if its values are too varied to be categories
_SERIAL_DAYS = 10_000, 60_000  # 1927 to 2064, as a spreadsheet stores dates
# Digits stored as text, as a spreadsheet's leading ' asks, or with a unit.
_QUANTITY = r"^'?(?:0|-?[1-9][\d,]*)(?:\.\d+)? ?[\pL°/]*$"


def infer_schema(
    table: Divided,
    exclude: Iterable[str] = (),
    categorical: Iterable[str] = (),
    threads: int | None = None,
    min_level_rows: int = 3,
) -> tuple[Schema, list[str]]:
    """Return the schema of every column but the excluded, and what the user should hear of it.

    Neither of them holds a cell's text that fewer than `min_level_rows` rows have.
    """
    source = table.source
    if source.sparse:
        return _sparse_schema(table, list(exclude), list(categorical))
    excluded = {source.find(name, "--drop") for name in exclude}
    forced = {source.find(name, "--categorical") for name in categorical}
    names = [name for name in table.names if name not in excluded]

    def decide(at: int) -> tuple[Column, list[str]]:
        inference = _Inference(Scan(table, names[at]), min_level_rows)
        column = inference.as_categories() if names[at] in forced else inference.decide()
        return column, inference.notes

    # Workers ask their questions in step, and so from one thread.
    decided = over_columns(decide, len(names), table, threads if table.workers.size == 1 else 1)
    columns = tuple(column for column, _ in decided)
    left_out: dict[str, list[str]] = {}
    for column in columns:
        if column.kind == "ignored":
            left_out.setdefault(column.reason, []).append(column.name)
    notes = [
        f"Left out {listed(names, 30)}: {reason.replace('it', 'each', len(names) > 1)}."
        for reason, names in left_out.items()
    ]
    if all(column.kind == "ignored" for column in columns):
        advice = " --categorical COL keeps a column." if columns else ""
        if any("no category with" in reason for reason in left_out):
            advice = " --set min_level_rows=1 keeps rare categories."
        raise GradwoodError(
            " ".join([f"{source.name} has no column to learn from.", *notes]) + advice
        )
    notes += [note for _, column_notes in decided for note in column_notes]
    return Schema(columns, tuple(source.names)), notes


def holds_codes(scan: Scan) -> bool:
    """Tell whether a column of text has digits that are names rather than quantities."""

    def only_digits(cells: Cells) -> bool | None:  # None if all are null
        found: bool | None = pc.all(pc.ascii_is_decimal(cells.values)).as_py()
        return found

    def has_codes(cells: Cells) -> bool:
        return cells.integers is None and bool(matches(cells.distinct.text, numbers.CODE).any())

    # Whoever stored digits as text meant them as text, unless an "NA" or a space among them forced
    # it, or the whole table was read as text.
    table = scan.table
    if scan.source.typed and set(scan.each(only_digits)) - {None} == {True}:
        all_text = all(table.like(name).form == "text" for name in table.names)
        if not (all_text and scan.source.decimal_marks):
            return True
    return scan.any(has_codes)


def _text(cells: Cells) -> Arrow:
    return cells.distinct.text


def _by_row(parse: Callable[[Cells], reading.Parsed]) -> Reader:
    return lambda cells: parse(cells).values[cells.distinct.rows]


class _Inference:
    """One column's decision, and the notes on it."""

    def __init__(self, scan: Scan, min_level_rows: int) -> None:
        self.scan, self.name, self.options = scan, scan.name, scan.source.options
        self.min_level_rows = min_level_rows
        self.notes: list[str] = []

    def decide(self) -> Column:
        scan, form = self.scan, self.scan.like.form
        if form == "nested":
            return self._ignored(f"holds {scan.like.values.type}")
        if form != "category" and notation.are_bare_digits(scan):
            return self._datetime(_by_row(reading.date_parser(scan)))
        if form == "number":
            return self._numeric(Cells.stored_numbers)
        if form == "time":
            return self._datetime(Cells.stored_numbers)
        if form == "text" and not holds_codes(scan):
            if not scan.any(lambda cells: cells.integers is None):
                return self._numeric(lambda cells: floats(cells.integers))
            if column := self._numbers_in_text() or self._dates_in_text():
                return column
        column = self.as_categories(forced=False)
        if len(column.categories) > _MOST_WORDS and matches(column.known, _QUANTITY).all():
            self.notes.append(
                f"Column {self.name!r} is taken as categories, such as "
                f"{listed(column.categories[:2])}. If they are quantities, store plain numbers."
            )
        return column

    def as_categories(self, forced: bool = True) -> Column:
        column, notes = infer_categories(reading.flat(self.scan), self.min_level_rows, forced)
        self.notes += notes
        return column

    def _numbers_in_text(self) -> Column | None:
        def is_number(cells: Cells) -> Array:
            return cells.view(numbers.readings_of).is_number()

        scan, given = self.scan, self.options.decimal
        if not numbers.read_both_ways(scan.distinct(_text, numbers.PROBE)).is_number().any():
            return None
        if not self._mostly(is_number, "numbers"):
            return None
        parse = reading.number_parser(scan)
        if given and (found := scan.first(lambda cells: is_number(cells) & parse(cells).words)):
            raise GradwoodError(
                f"Column {self.name!r} has {quoted(found.text)} on {scan.where(found)}, which does "
                f"not fit --decimal {given}. Mend it or the flag."
            )
        column = self._numeric(_by_row(parse))
        if column.kind == "ignored":
            return column
        mark = notation.mark_to_save(scan)
        plain = given or notation.shown_marks(scan) or scan.any(numbers.has_point_currency)
        if mark and not plain and (found := scan.first(notation.ambiguous_numbers)):
            self.notes.append(
                f"Column {self.name!r} has a number on {scan.where(found)} that could be read in "
                f"two ways. Its decimal mark is taken to be {mark!r}, as in other columns; "
                "--decimal sets it."
            )
        if percent := scan.any(numbers.has_percent_signs):
            self.notes.append(f"Column {self.name!r} has percent signs: 50% is read as 0.5.")
        column = replace(column, decimal=mark, percent=percent)
        return self._with_words(column, lambda cells: parse(cells).words, "numbers")

    def _dates_in_text(self) -> Column | None:
        def is_date(cells: Cells) -> Array:
            return ~np.isnan(reduce(np.fmax, cells.view(dates.readings_of).values()))

        if not notation.may_hold_dates(self.scan) or not self._mostly(is_date, "dates"):
            return None
        parse, order = reading.date_parser(self.scan), notation.date_order(self.scan)
        column = self._datetime(_by_row(parse))
        if column.kind == "ignored":
            return column
        if order and not self.options.date_order:
            self.notes.append(
                f"Column {self.name!r} holds dates with the {ORDER_WORDS[order]}; --date-order "
                "sets it."
            )
        column = replace(column, date_order=order)
        return self._with_words(column, lambda cells: parse(cells).words, "dates")

    def _mostly(self, is_value: Reader, noun: str) -> bool:
        """Tell whether these texts are the column's values, and any others stand for missing."""

        def is_word(cells: Cells) -> Array:
            return ~is_value(cells) & ~cells.view(numbers.no_values)

        scan = self.scan
        if (found := scan.first(is_word)) is None:
            return scan.any(is_value)
        in_values, in_words = scan.count(is_value), scan.count(is_word)
        if in_words > in_values:
            return False
        words = scan.distinct(lambda cells: _text(cells).filter(is_word(cells)), _MOST_SLIPS + 1)
        n_distinct = scan.tally(lambda it: hashes.of_text(_text(it).filter(is_value(it)))).different
        if in_words <= 0.05 * in_values and n_distinct > 2 * _MOST_WORDS:  # slips in typing
            most_words = _MOST_SLIPS if 2 * n_distinct > in_values else _MOST_WORDS
        elif n_distinct > _MOST_WORDS:  # such as "unknown"
            like_levels = noun == "numbers" and matches(words, r"\d").any()  # A7 or 10+
            most_words = 0 if like_levels else _MOST_WORDS
        else:
            most_words = 0
        if len(words) <= most_words:
            return True
        if in_words <= 0.1 * in_values or n_distinct > 2 * _MOST_WORDS:
            self.notes.append(
                f"Column {self.name!r} is taken as text, though it is mostly {noun}: "
                f"{counted(in_words, 'row')} (first on {scan.where(found)}) hold something else. "
                f"Empty such cells to have it read as {noun}."
            )
        return False

    def _with_words(self, column: Column, is_word: Reader, noun: str) -> Column:
        """Record the words that count as missing. A rare one may be a name, and is not kept."""
        scan = self.scan
        if (found := scan.first(is_word)) is None:
            return column
        words = scan.distinct(lambda it: _text(it).filter(is_word(it)), MOST_CATEGORIES).sort()
        counts = scan.count_each(_text, words)
        kept = (counts >= self.min_level_rows) | ~matches(words, r"[\pL\pN]")
        known, strays = words.filter(kept).to_pylist(), not kept.all()
        shown = [listed(known)] * bool(known) + ["other text"] * strays
        self.notes.append(
            f"Column {self.name!r} holds {noun}, so {' and '.join(shown)} in "
            f"{counted(int(counts.sum()), 'row')} (first on {scan.where(found)}) counts as "
            "missing; --categorical reads it as categories."
        )
        return replace(column, missing_words=tuple(known), stray_words=strays)

    def _numeric(self, read: Reader) -> Column:
        def tally() -> hashes.Tally:
            return self.scan.tally(lambda cells: hashes.of_numbers(Extent.within(read(cells))))

        extent = self.scan.fold(lambda cells: Extent.of(read(cells)), Extent.merge)
        column = self._ranged("numeric", extent)
        if column.kind == "ignored" or not extent.present:
            return column
        low, high = extent.low, extent.high
        if extent.whole and identifiers.numbers_identify(
            self.name, extent.present, low, high, tally
        ):
            return self._ignored(identifiers.IDENTIFIER)
        if extent.counting and extent.present >= identifiers.FEWEST_ROWS:
            self.notes.append(
                f"Column {self.name!r} goes up by one in each row. If it only numbers the rows, "
                "leave it out with --drop."
            )
        if _SERIAL_DAYS[0] <= low <= high <= _SERIAL_DAYS[1] and notation.is_named_for_dates(
            self.name
        ):
            self.notes.append(
                f"Column {self.name!r} is read as numbers, such as {low:.15g}. If they are a "
                "spreadsheet's count of days, format them as dates to use months and weekdays."
            )
        return replace(column, offset=_offset(low, high, extent.whole))

    def _datetime(self, read: Reader) -> Column:
        def some_parts(cells: Cells) -> list[set[float]]:
            """Return the value that each part has throughout, or else two that it has."""
            present, found = Extent.within(read(cells)), []
            for part in dates.PARTS[1:]:
                values = dates.date_part(part, present[:99], 0)
                if len(values) and not np.ptp(values):
                    values = dates.date_part(part, present, 0)
                found.append({values.min(), values.max()} if len(values) else set())
            return found

        extent = self.scan.fold(lambda cells: Extent.of(read(cells)), Extent.merge)
        column = self._ranged("datetime", extent)
        if column.kind == "ignored" or not extent.present:
            return column
        origin = extent.low // dates.DAY * dates.DAY
        if origin == 0 and extent.high <= dates.DAY:
            return replace(column, parts=("hour",))
        seen = zip(dates.PARTS[1:], *self.scan.each(some_parts), strict=True)
        parts = [part for part, *values in seen if len(set().union(*values)) > 1]
        return replace(column, offset=origin, parts=("elapsed", *parts))

    def _ranged(self, kind: str, extent: Extent) -> Column:
        """Return a column with its range and count of gaps."""
        n_rows, missing = self.scan.table.total, extent.missing
        if missing == n_rows:
            return self._ignored(EMPTY)
        if huge := n_rows - missing - extent.present:
            self.notes.append(
                f"Column {self.name!r} is infinite or beyond ±3.4e38 in {counted(huge, 'row')}; "
                "those count as its largest or smallest value."
            )
        if not extent.present:
            return Column(self.name, kind, missing=missing)
        if extent.low == extent.high and extent.present == n_rows:
            return self._ignored(CONSTANT)
        return Column(self.name, kind, missing=missing, low=extent.low, high=extent.high)

    def _ignored(self, reason: str) -> Column:
        return Column.ignored(self.name, reason)


def _offset(low: float, high: float, whole: bool) -> float:
    """Return what to subtract so that float32 can tell the values apart; usually nothing."""
    size, spread = max(abs(low), abs(high)), high - low
    if whole:
        return low if size > 2**24 and size > 4 * spread else 0.0
    return low if size > 2**11 * spread > 0 else 0.0  # under some 4,000 steps across the range


def _sparse_schema(
    table: Divided, exclude: list[str], categorical: list[str]
) -> tuple[Schema, list[str]]:
    """Every index that occurs is a numeric column, since its absence from a row tells too."""
    source = table.source
    if categorical:
        raise GradwoodError(f"--categorical does not apply to {source.name}: LibSVM is numeric.")
    own = reduce(
        SparseExtents.merge, map(SparseExtents.of, table.sparse_blocks()), SparseExtents.none()
    )
    extents = reduce(SparseExtents.merge, table.workers.gather(own))
    columns = {
        f"f{index}": Column(f"f{index}", "numeric", missing=table.total - n, low=low, high=high)
        for index, n, low, high in zip(*(array.tolist() for array in extents), strict=True)
    }
    for name in exclude:
        if columns.pop(name, None) is None:
            source.find(name, "--drop")
    if not columns:
        raise GradwoodError(f"{source.name} has no column to learn from.")
    return Schema(tuple(columns.values()), (*source.names, *columns)), []
