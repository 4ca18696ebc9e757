"""How far the rows being scored have moved from those that the model was trained on."""

import math
from collections import Counter

import numpy as np
import pyarrow.compute as pc

from gradwood.runtime.arrays import Array
from gradwood.tables.convert.zones import LOCAL
from gradwood.tables.schema.column import Column
from gradwood.tables.values.arrow import Cells, Distinct
from gradwood.tables.values.numbers import has_percent_signs
from gradwood.tables.values.wording import counted, listed

_MANY_UNSEEN = 0.05  # of the rows, beyond those that training's rare categories foretell
_EXAMPLES = 3
_MIN_ROWS_EMPTY = 20  # in fewer, a column may be empty on purpose or by chance


class Drift:
    """Counts, by column name, over all the batches that `Schema.encode` is given it for.

    A value is far out of range if it lies outside the training range by more than that range's
    own width.
    """

    def __init__(self) -> None:
        self.rows = 0
        self.unseen: Counter[str] = Counter()
        self.far: Counter[str] = Counter()
        self._gaps: Counter[str] = Counter()  # in columns that had none in training
        self._words: Counter[str] = Counter()  # among numbers or dates, and new
        #: The share of rows that is expected to be unseen, and whether they have a bucket.
        self._rare: dict[str, tuple[float, bool]] = {}
        self._examples: dict[str, list[str]] = {}
        self._in_utc: dict[str, str] = {}  # training's zone, which only offsets told
        self._ranges: dict[str, str] = {}
        #: Whether batches had percent signs, by name and whether training did.
        self._signs: dict[tuple[str, bool], set[bool]] = {}

    def _count_gaps(self, column: Column, count: int) -> None:
        if not column.missing:
            self._gaps[column.name] += count

    def count_unseen(self, column: Column, distinct: Distinct, codes: Array) -> None:
        present = distinct.present()
        if not present.any() and np.isnan(codes).all():
            self._count_gaps(column, len(distinct.rows))
        unseen = np.isnan(codes) & present
        if unseen.any():
            self._rare[column.name] = column.unseen_share, column.bucket
            self._count(self.unseen, column.name, distinct, unseen)

    def count_words(self, column: Column, distinct: Distinct, words: Array) -> None:
        self._count(self._words, column.name, distinct, words)

    def _count(self, counts: Counter[str], name: str, distinct: Distinct, chosen: Array) -> None:
        counts[name] += int(distinct.counts()[chosen].sum())
        self._add_examples(name, pc.unique(distinct.text.filter(chosen))[:_EXAMPLES].to_pylist())

    def _add_examples(self, name: str, examples: list[str]) -> None:
        self._examples[name] = [*dict.fromkeys(self._examples.get(name, []) + examples)][:_EXAMPLES]

    def count_far(self, column: Column, values: Array) -> None:
        if column.low is None or column.high is None:
            return
        if np.isnan(values).all():
            self._count_gaps(column, len(values))
        width = column.high - column.low
        if count := np.count_nonzero(
            (values < column.low - width) | (values > column.high + width)
        ):
            self.far[column.name] += int(count)
            self._ranges[column.name] = column.range_text()

    def compare_percent(self, column: Column, cells: Cells) -> None:
        """A schema of version 1 takes a bare 10 for 1000%, which later ones refuse."""
        if column.low is not None and column.version == 1:
            self._signs.setdefault((column.name, column.percent), set()).add(
                has_percent_signs(cells)
            )

    def note_utc(self, column: Column) -> None:
        self._in_utc[column.name] = column.zone

    def merge(self, later: "Drift") -> "Drift":
        """Add the counts of another worker's rows."""
        self.rows += later.rows
        self.unseen += later.unseen
        self.far += later.far
        self._gaps += later._gaps
        self._words += later._words
        self._ranges |= later._ranges
        self._rare |= later._rare
        self._in_utc |= later._in_utc
        for name, examples in later._examples.items():
            self._add_examples(name, examples)
        for key, signs in later._signs.items():
            self._signs.setdefault(key, set()).update(signs)
        return self

    def warnings(self) -> list[str]:
        """Return a sentence for each column that is unlike what it was in training."""
        total = counted(self.rows, "row")
        unseen = [
            f"Column {name!r} has categories unseen in training, such as "
            f"{listed(self._examples[name])}, in {count:,} of {total}; they count as "
            f"{'its rare ones' if self._rare[name][1] else 'missing'}."
            for name, count in sorted(self.unseen.items())
            if count >= self._many_unseen(self._rare[name][0])
        ]
        words = [
            f"Column {name!r} has words among its values, such as {listed(self._examples[name])}, "
            f"in {count:,} of {total}; they count as missing, as its words did in training."
            for name, count in sorted(self._words.items())
        ]
        far = [
            f"Column {name!r} is far outside its training range ({self._ranges[name]}) in "
            f"{count:,} of {total}. Check its units; predictions there are less sure."
            for name, count in sorted(self.far.items())
        ]
        percent = [
            f"Column {name!r} has percent signs {'only in' if trained else 'here but not in'} "
            "training. 50% is read as 0.5 and a bare 50 as 50: check that the two files agree."
            for (name, trained), signs in sorted(self._signs.items())
            if any(signs) != trained
        ]
        empty = [
            f"Column {name!r} is empty in all {total}, and was never so in training. If it holds "
            "a spreadsheet's formulas, save their values."
            for name, count in sorted(self._gaps.items())
            if count == self.rows >= _MIN_ROWS_EMPTY
        ]
        in_utc = [
            f"Column {name!r} is in UTC here, and had the offsets of several zones in training. "
            "Convert it to local time, unless that is UTC."
            if zone == LOCAL
            else f"Column {name!r} is in UTC here, and is moved to training's {zone}. If the "
            "clocks there change, convert it to local time."
            for name, zone in sorted(self._in_utc.items())
        ]
        return unseen + words + far + percent + empty + in_utc

    def _many_unseen(self, share: float) -> float:
        """Return the fewest unseen rows that are a surprise, if this share of them is usual."""
        by_chance = 3 * math.sqrt(self.rows * share * (1 - share))
        return (share + _MANY_UNSEEN) * self.rows + by_chance
