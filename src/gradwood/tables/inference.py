"""Deciding, once, what each column means."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables import dates, identifiers, numbers
from gradwood.tables.cells import (
    Cells,
    category_keys,
    floats,
    loose_keys,
    matches,
    repeated,
)
from gradwood.tables.column import ORDER_WORDS, Column
from gradwood.tables.encoding import FLOAT32_MAX, over_columns
from gradwood.tables.names import counted, listed, quoted
from gradwood.tables.reading import Parsed, flat_cells, moments_of, parse_dates, parse_numbers
from gradwood.tables.schema import Schema
from gradwood.tables.table import SparseCells, Table

MOST_CATEGORIES = 2**24  # float32 holds every code below this exactly

_CONSTANT = "has the same value in every row"
_MOST_WORDS = 10  # different words that a column of numbers or dates may hold
_MOST_SLIPS = 1000  # the same, if its values are too varied to be categories
_QUANTITY = r"^(?:0|-?[1-9][\d,]*)(?:\.\d+)? ?[\pL°/]*$"  # digits stored as text, or with a unit


def infer_schema(
    table: Table,
    exclude: Iterable[str] = (),
    categorical: Iterable[str] = (),
    threads: int | None = None,
) -> tuple[Schema, list[str]]:
    """Return the schema of every column but the excluded, and what the user should hear of it."""
    source = table.source
    if table.sparse is not None:
        return _sparse_schema(table, table.sparse, list(exclude), list(categorical))
    excluded = {source.find(name, "--drop") for name in exclude}
    forced = {source.find(name, "--categorical") for name in categorical}
    names = [name for name in table.names if name not in excluded]

    def decide(at: int) -> tuple[Column, list[str]]:
        inference = _Inference(table, names[at])
        column = inference.as_categories() if names[at] in forced else inference.decide()
        return column, inference.notes

    decided = over_columns(decide, len(names), len(table), threads)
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
        raise GradwoodError(
            " ".join([f"{source.name} has no column to learn from.", *notes]) + advice
        )
    notes += [note for _, column_notes in decided for note in column_notes]
    return Schema(columns, tuple(source.names)), notes


def holds_codes(table: Table, cells: Cells) -> bool:
    """Tell whether a column of text has digits that are names rather than quantities."""
    # Whoever stored digits as text meant them as text, unless an "NA" or a space among them forced
    # it, or the whole table was read as text.
    if table.source.typed and pc.all(pc.ascii_is_decimal(cells.values)).as_py():
        all_text = all(table.cells(name).form == "text" for name in table.names)
        if not (all_text and table.source.decimal_marks):
            return True
    return cells.integers is None and bool(matches(cells.distinct.text, numbers.CODE).any())


class _Inference:
    """One column's decision, and the notes on it."""

    def __init__(self, table: Table, name: str) -> None:
        self.table, self.name = table, name
        self.cells = table.cells(name)
        self.notes: list[str] = []

    def decide(self) -> Column:
        cells = self.cells
        if cells.form == "nested":
            return self._ignored(f"holds {cells.values.type}")
        if cells.form != "category" and dates.are_bare_digits(self.name, cells):
            return self._datetime(moments_of(self.table, self.name))
        if cells.form == "number":
            return self._numeric(cells.stored_numbers())
        if cells.form == "time":
            return self._datetime(cells.stored_numbers())
        if cells.form == "text" and not holds_codes(self.table, cells):
            if cells.integers is not None:
                return self._numeric(floats(cells.integers))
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
        distinct = flat_cells(self.table, self.name).distinct
        levels = pc.unique(category_keys(distinct.text).drop_null())
        n_values = int(distinct.counts()[distinct.present()].sum())
        missing = len(self.table) - n_values
        if n_values == 0:
            return self._ignored("is empty")
        if len(levels) == 1 and not missing:
            return self._ignored(_CONSTANT)
        if not forced and (why := identifiers.why_text_is_useless(self.name, levels, n_values)):
            return self._ignored(why)
        if len(levels) > MOST_CATEGORIES:
            return self._ignored(f"has more than {MOST_CATEGORIES:,} categories")
        levels = levels.sort()
        if alike := levels.filter(repeated(loose_keys(levels))).to_pylist():
            self.notes.append(
                f"Column {self.name!r} has categories that differ only in letter case or a full "
                f"stop, and are kept apart: {listed(sorted(alike, key=str.casefold), 4)}."
            )
        categories = tuple(levels.to_pylist())
        return Column(self.name, "categorical", missing=missing, categories=categories)

    def _numbers_in_text(self) -> Column | None:
        distinct = self.cells.distinct
        text = distinct.text
        if not numbers.may_hold_numbers(text):
            return None
        readings = numbers.read_both_ways(text)
        is_number = readings.is_number()
        if not self._mostly(is_number, "numbers"):
            return None
        parsed = parse_numbers(self.table, self.name, readings)
        if (contrary := is_number & parsed.words).any():
            row, value = distinct.first_row(contrary)
            raise GradwoodError(
                f"Column {self.name!r} has {quoted(value)} on {self.table.where(row)}, which does "
                f"not fit --decimal {self.table.source.options.decimal}. Mend it or the flag."
            )
        column = self._numeric(parsed.values[distinct.rows])
        if column.kind == "ignored":
            return column
        given = self.table.source.options.decimal
        plain = given or readings.marks() or numbers.has_point_currency(text)
        if parsed.convention and not plain:
            row, value = distinct.first_row(readings.is_ambiguous())
            self.notes.append(
                f"Column {self.name!r} has {quoted(value)}, read as "
                f"{parsed.values[distinct.rows[row]]:.15g} since other columns have "
                f"{parsed.convention!r} as their decimal mark; --decimal sets it."
            )
        percent = numbers.has_percent_signs(self.cells)
        if percent:
            self.notes.append(f"Column {self.name!r} has percent signs: 50% is read as 0.5.")
        words = self._words(parsed, "numbers")
        return replace(column, decimal=parsed.convention, percent=percent, missing_words=words)

    def _dates_in_text(self) -> Column | None:
        distinct = self.cells.distinct
        if not dates.may_hold_dates(distinct.text.drop_null()):
            return None
        readings = dates.parse(distinct.text, ("dmy", "mdy", "ymd"))
        if not self._mostly(~np.isnan(np.fmax.reduce(readings)), "dates"):
            return None
        parsed = parse_dates(self.table, self.name)
        column = self._datetime(parsed.values[distinct.rows])
        if column.kind == "ignored":
            return column
        if parsed.convention and not self.table.source.options.date_order:
            order = ORDER_WORDS[parsed.convention]
            self.notes.append(
                f"Column {self.name!r} holds dates with the {order}; --date-order sets it."
            )
        words = self._words(parsed, "dates")
        return replace(column, date_order=parsed.convention, missing_words=words)

    def _mostly(self, is_value: Array, noun: str) -> bool:
        """Tell whether these texts are the column's values, and any others stand for missing."""
        distinct = self.cells.distinct
        is_word = ~is_value & ~numbers.means_no_value(distinct.text)
        if not is_word.any():
            return bool(is_value.any())
        counts = distinct.counts()
        in_values, in_words = counts[is_value].sum(), counts[is_word].sum()
        words, n_distinct = distinct.text.filter(is_word), is_value.sum()
        if in_words <= 0.05 * in_values and n_distinct > 2 * _MOST_WORDS:  # slips in typing
            most_words = _MOST_SLIPS if 2 * n_distinct > in_values else _MOST_WORDS
        elif in_words <= in_values and n_distinct > _MOST_WORDS:  # such as "unknown"
            like_levels = noun == "numbers" and matches(words, r"\d").any()  # A7 or 10+
            most_words = 0 if like_levels else _MOST_WORDS
        else:
            most_words = 0
        if len(words) <= most_words:
            return True
        if in_words <= 0.1 * in_values:
            row, value = distinct.first_row(is_word)
            self.notes.append(
                f"Column {self.name!r} is taken as text, though it is mostly {noun}: it has "
                f"{quoted(value)} on {self.table.where(row)}. Empty such cells to have it read as "
                f"{noun}."
            )
        return False

    def _words(self, parsed: Parsed, noun: str) -> tuple[str, ...]:
        if not parsed.words.any():
            return ()
        distinct = self.cells.distinct
        words = sorted(set(distinct.text.filter(parsed.words).to_pylist()))
        row, _ = distinct.first_row(parsed.words)
        self.notes.append(
            f"Column {self.name!r} holds {noun}, so {listed(words)} in "
            f"{counted(distinct.counts()[parsed.words].sum(), 'row')} (first on "
            f"{self.table.where(row)}) counts as missing; --categorical reads it as categories."
        )
        return tuple(words)

    def _numeric(self, values: Array) -> Column:
        column, present = self._ranged("numeric", values)
        if column.kind == "ignored" or column.low is None or column.high is None:
            return column
        whole = (present[:100] % 1 == 0).all() and (np.floor(present) == present).all()
        if whole and identifiers.numbers_identify(self.name, present):
            return self._ignored(identifiers.IDENTIFIER)
        if whole and identifiers.counts_rows(present):
            self.notes.append(
                f"Column {self.name!r} goes up by one in each row. If it only numbers the rows, "
                "leave it out with --drop."
            )
        return replace(column, offset=_offset(column.low, column.high, bool(whole)))

    def _datetime(self, seconds: Array) -> Column:
        column, present = self._ranged("datetime", seconds)
        if column.kind == "ignored" or column.low is None or column.high is None:
            return column
        origin = column.low // dates.DAY * dates.DAY
        if origin == 0 and column.high <= dates.DAY:
            return replace(column, parts=("hour",))
        parts = [
            part
            for part in dates.PARTS[1:]
            if any(np.ptp(dates.date_part(part, some, origin)) for some in (present[:99], present))
        ]
        return replace(column, offset=origin, parts=("elapsed", *parts))

    def _ranged(self, kind: str, values: Array) -> tuple[Column, Array]:
        """Return a column with its range and count of gaps, and its finite values."""
        low, high = values.min(initial=np.inf), values.max(initial=-np.inf)
        present, missing = values, 0
        if not -FLOAT32_MAX <= low <= high <= FLOAT32_MAX:
            present = values[np.abs(values) <= FLOAT32_MAX]
            missing = int(np.isnan(values).sum())
            if missing == len(values):
                return self._ignored("is empty"), present
            if huge := len(values) - missing - len(present):
                self.notes.append(
                    f"Column {self.name!r} is infinite or beyond ±3.4e38 in "
                    f"{counted(huge, 'row')}; those count as its largest or smallest value."
                )
            if not len(present):
                return Column(self.name, kind, missing=missing), present
            low, high = present.min(), present.max()
        if low == high and len(present) == len(values):
            return self._ignored(_CONSTANT), present
        return Column(self.name, kind, missing=missing, low=float(low), high=float(high)), present

    def _ignored(self, reason: str) -> Column:
        return Column(self.name, "ignored", f"it {reason}")


def _offset(low: float, high: float, whole: bool) -> float:
    """Return what to subtract so that float32 can tell the values apart; usually nothing."""
    size, spread = max(abs(low), abs(high)), high - low
    if whole:
        return low if size > 2**24 and size > 4 * spread else 0.0
    return low if size > 2**11 * spread > 0 else 0.0  # under some 4,000 steps across the range


def _sparse_schema(
    table: Table, cells: SparseCells, exclude: list[str], categorical: list[str]
) -> tuple[Schema, list[str]]:
    """Every index that occurs is a numeric column, since its absence from a row tells too."""
    source = table.source
    if categorical:
        raise GradwoodError(f"--categorical does not apply to {source.name}: LibSVM is numeric.")
    present = np.isfinite(cells.values)
    values = cells.values[present]
    indices, owners, counts = np.unique(
        cells.columns[present], return_inverse=True, return_counts=True
    )
    low = np.full(len(indices), np.inf, np.float32)
    high = -low
    np.minimum.at(low, owners, values)
    np.maximum.at(high, owners, values)
    columns = {
        f"f{index}": Column(f"f{index}", "numeric", missing=len(table) - n, low=least, high=most)
        for index, n, least, most in zip(
            *(array.tolist() for array in (indices, counts, low, high)), strict=True
        )
    }
    for name in exclude:
        if columns.pop(name, None) is None:
            source.find(name, "--drop")
    if not columns:
        raise GradwoodError(f"{source.name} has no column to learn from.")
    return Schema(tuple(columns.values()), (*source.names, *columns)), []
