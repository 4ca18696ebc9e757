"""What numeric and datetime columns share: a range, a notation, and words that count as missing."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import Option
from gradwood.tables.convert.parsers import Parsed, Parser
from gradwood.tables.schema import column as base
from gradwood.tables.schema.categories import MAX_CATEGORIES
from gradwood.tables.schema.drift import Drift, Shift
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.store.ranges import NumberSummary
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import RawColumn, flags, matches, texts
from gradwood.tables.values.numbers import MISSING_MARK
from gradwood.tables.values.options import DECIMAL_MARKS
from gradwood.tables.values.wording import Advice, counted, listed

RETRAIN = ", or train again with ", Option("categorical"), " if the column holds categories"


@dataclass(frozen=True, kw_only=True)
class RangedColumn(base.Column):
    low: base.Finite | None = None  # the range in training; for dates, in seconds since 1970
    high: base.Finite | None = None
    offset: base.Finite = 0.0  # subtracted before rounding to float32
    #: The decimal mark, if the text showed how to read 1,234.
    decimal: Annotated[str, base.one_of(*DECIMAL_MARKS)] | None = None
    percent: bool = False  # whether the text had percent signs
    unit: str = ""  # that the numbers carried, such as kg
    currency: str = ""  # its sign, if there was only one
    bounds: bool = False  # whether <0.5 and 90+ count as 0.5 and 90
    missing_words: tuple[str, ...] = ()  # stood among the values, and count as missing
    stray_words: bool = False  # whether others did, too rare to keep, so that any word is missing

    @classmethod
    def from_summary(cls, context: base.InferenceContext, summary: NumberSummary) -> Self:
        """Return a column with its range and its count of missing values."""
        name, n_rows, missing = context.scan.name, context.scan.table.total, summary.n_missing
        if missing == n_rows:
            raise base.UnusableColumn(base.EMPTY)
        if summary.low == summary.high and summary.n_values == n_rows:
            raise base.UnusableColumn(base.CONSTANT)
        if huge := n_rows - missing - summary.n_values:
            context.note(
                f"is infinite or beyond ±3.4e38 in {counted(huge, 'row')}; those count as its "
                "largest or smallest value."
            )
        low, high = (summary.low, summary.high) if summary.n_values else (None, None)
        return cls(name, missing=missing, low=low, high=high)

    def with_words(
        self, context: base.InferenceContext, scan: ColumnScan, parse: Parser, noun: str
    ) -> Self:
        """Record the words that count as missing. A rare one may be a name, and is not kept."""
        if (first := scan.first(lambda cells: parse(cells).words)) is None:
            return self
        words = scan.distinct(MAX_CATEGORIES, lambda cells: cells.text.filter(parse(cells).words))
        counts = scan.count_each(lambda cells: cells.text, words := words.sort())
        kept = (counts >= context.min_level_rows) | matches(words, MISSING_MARK)
        known, strays = words.filter(kept).to_pylist(), not kept.all()
        shown = [listed(known)] * bool(known) + ["other text"] * strays
        context.note(
            f"holds {noun}, so {' and '.join(shown)} in {counted(int(counts.sum()), 'row')} (first "
            f"on {first.place()}) counts as missing; --categorical reads it as categories."
        )
        return replace(self, missing_words=tuple(known), stray_words=strays)

    @abstractmethod
    def read(self, piece: ColumnScan, advice: Advice = (), drift: Drift | None = None) -> Array:
        """Return the values as float64, with NaN for missing. `advice` ends the error on a word."""

    def read_all(self, scan: ColumnScan, advice: Advice = ()) -> Array:
        """Return the same for all of this worker's rows."""
        self.prepare(scan)
        return scan.values(lambda piece: self.read(piece, advice))

    def to_json(self) -> dict[str, Any]:
        """The format has the keys about words last."""
        return dict(sorted(super().to_json().items(), key=lambda item: item[0].endswith("_words")))

    def range_text(self) -> str:
        return " to ".join(self._format(end) for end in (self.low, self.high) if end is not None)

    @abstractmethod
    def _format(self, value: float) -> str: ...

    def _describe_as(self, noun: str, *details: object) -> str:
        return self._description(
            noun if self.low is None else f"{noun} from {self.range_text()}",
            (self.unit or self.currency) and f"in {self.unit or self.currency}",
            self.decimal == "," and "with decimal commas",
            self.percent and "with 50% as 0.5",
            *details,
        )

    def _is_missing_word(self, cells: RawColumn) -> Array:
        return flags(pc.is_in(cells.text, texts(self.missing_words)))

    def _row_values(
        self, piece: ColumnScan, parsed: Parsed, expected: str, advice: Advice, drift: Drift | None
    ) -> Array:
        """Return each row's value. A new word is an error, unless training had stray words."""
        cells, words = piece.cells, parsed.words
        if words.any():
            words = words & ~self._is_missing_word(cells) & ~matches(cells.text, MISSING_MARK)
        if not self.stray_words and (cell := piece.first(lambda _: words)):
            problem = f"has {cell}, which is not {expected}. Fix or empty that cell"
            raise piece.error(problem, *advice, ".")
        if drift is not None and words.any():
            message = (
                "has words among its values, such as $examples, in $count of $total; they count as "
                "missing, as its words did in training."
            )
            drift.count_cells(Shift(2, self.name, message), cells, words)
        return parsed.values[cells.distinct.rows]

    def check_range(self, values: Array, drift: Drift | None) -> None:
        """Count the values that lie outside the training range by more than its width."""
        if drift is None or self.low is None or self.high is None:
            return
        self._check_empty(drift, bool(np.isnan(values).all()))
        width = self.high - self.low
        if far := np.count_nonzero((values < self.low - width) | (values > self.high + width)):
            message = (
                f"is far outside its training range ({self.range_text()}) in $count of $total. "
                "Check its units; predictions there are less sure."
            )
            drift.count(Shift(3, self.name, message), int(far))
