"""How the rows being scored differ from those that the model was trained on."""

import math
from collections import Counter
from string import Template
from typing import NamedTuple

from gradwood.runtime.arrays import Array
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import RawColumn
from gradwood.tables.values.wording import counted, listed

_EXCESS_SHARE = 0.05  # of the rows, beyond the usual share
_EXAMPLES = 3


class Shift(NamedTuple):
    """One way in which a column may differ from training, and when to warn of it."""

    rank: int  # among the warnings
    column: str
    message: str  # follows the column's name; a template with $count, $total and $examples
    usual_share: float | None = None  # of rows like training's that show it too
    min_rows: int = 0  # of all that were scored


class Drift:
    """Counts the rows that show each shift, over all the batches that are encoded with it."""

    def __init__(self) -> None:
        self.rows = 0
        self._counts: Counter[Shift] = Counter()
        self._examples: dict[Shift, list[str]] = {}
        self._ruled_out: set[Shift] = set()

    def count(self, shift: Shift, n_rows: int = 1) -> None:
        self._counts[shift] += n_rows

    def count_cells(self, shift: Shift, cells: RawColumn, mask: Array) -> None:
        """Count the rows of some distinct cells, and keep examples."""
        self.count(shift, int(cells.distinct.counts()[mask].sum()))
        self._add_examples(shift, pc.unique(cells.text.filter(mask))[:_EXAMPLES].to_pylist())

    def require(self, shift: Shift, is_shown: bool) -> None:
        """Record a shift that is worth a warning only if every batch shows it."""
        if is_shown:
            self.count(shift)
        else:
            self._ruled_out.add(shift)

    def merge(self, later: "Drift") -> "Drift":
        """Add the counts of another worker's rows."""
        self.rows += later.rows
        self._counts += later._counts
        self._ruled_out |= later._ruled_out
        for shift, examples in later._examples.items():
            self._add_examples(shift, examples)
        return self

    def warnings(self) -> list[str]:
        return [
            f"Column {shift.column!r} "
            + Template(shift.message).safe_substitute(
                count=f"{count:,}",
                total=counted(self.rows, "row"),
                examples=listed(self._examples.get(shift, ())),
            )
            for shift, count in sorted(self._counts.items())
            if self._is_surprising(shift, count)
        ]

    def _is_surprising(self, shift: Shift, count: int) -> bool:
        if shift in self._ruled_out or self.rows < shift.min_rows:
            return False
        if (share := shift.usual_share) is None:
            return True
        by_chance = 3 * math.sqrt(self.rows * share * (1 - share))
        return count >= (share + _EXCESS_SHARE) * self.rows + by_chance

    def _add_examples(self, shift: Shift, examples: list[str]) -> None:
        examples = self._examples.get(shift, []) + examples
        self._examples[shift] = list(dict.fromkeys(examples))[:_EXAMPLES]
