"""A column that gives no features."""

from dataclasses import dataclass

from gradwood.runtime.arrays import Array
from gradwood.tables.schema.column import Column, InferenceContext
from gradwood.tables.schema.drift import Drift
from gradwood.tables.store.column_scan import ColumnScan


@dataclass(frozen=True)
class IgnoredColumn(Column):
    kind = "ignored"
    is_used = False
    features = ()

    reason: str = ""

    @classmethod
    def infer(cls, context: InferenceContext) -> Column | None:
        name, stored = context.scan.name, context.scan.cells
        return cls(name, f"it holds {stored.values.type}") if context.form == "nested" else None

    def encode(self, piece: ColumnScan, out: Array, drift: Drift | None) -> None:
        """There are no features to fill."""

    def describe(self) -> str:
        return f"left out: {self.reason}"
