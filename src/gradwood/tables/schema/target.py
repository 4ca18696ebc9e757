"""The target column as a model stores it: its task, its classes, and how to read its values."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables.convert import precision
from gradwood.tables.convert.matching import codes_of
from gradwood.tables.schema.kinds.numeric import NumericColumn
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.store.table import ShardedTable
from gradwood.tables.values import arrow
from gradwood.tables.values import compute as pc
from gradwood.tables.values.wording import Advice, listed

CLASS_TASKS = ("binary", "multiclass")


class _LabelRecord(msgspec.Struct):
    name: str
    task: str
    classes: tuple[str | bool | int | float, ...]


@dataclass(frozen=True)
class Label:
    name: str
    task: str
    classes: tuple[Any, ...] = ()  # sorted; all text, all booleans or all numbers
    #: How its numbers are written. The range has one digit, so as to reveal no row's value.
    notation: NumericColumn = field(default=NumericColumn(""))
    #: Integers that no task was given for, sorted: they may be class codes after all.
    possible_classes: tuple[int, ...] = field(default=(), compare=False)

    def encode(self, table: ShardedTable, unseen_ok: bool = False) -> Array:
        """Return each row's number or the position of its class: float64, NaN where it has none.

        A class that is not among `classes` is an error, or NaN if `unseen_ok`.
        """
        scan = ColumnScan.flat(table, self.name, "the target")
        if not self.classes:
            return read_finite(scan, self.notation)
        if not isinstance(self.classes[0], str | bool):
            self.notation.prepare(scan)
        return scan.values(lambda piece: self._positions(piece, unseen_ok))

    def _positions(self, piece: ColumnScan, unseen_ok: bool) -> Array:
        cells = piece.cells
        if isinstance(self.classes[0], str | bool):
            known = arrow.category_keys(arrow.texts([str(value) for value in self.classes]))
            positions = codes_of(cells, known)[cells.distinct.rows]
            present = cells.distinct.present()[cells.distinct.rows]
        else:
            values = integers_of(cells)
            are_integers = all(type(value) is int for value in self.classes)
            if values is not None and are_integers and not self.notation.missing_values:
                fitting = [value if abs(value) < 2**63 else None for value in self.classes]
                known = pa.array(fitting, pa.int64())  # floats would merge long ones
            else:  # adding 0.0 turns -0.0 into 0.0
                values = pa.array(self.notation.read(piece) + 0.0, from_pandas=True)
                known = pa.array(np.array(self.classes, float))
            positions, present = arrow.positions_in(values, known), arrow.flags(pc.is_valid(values))
            if pa.types.is_floating(values.type) and (present & np.isnan(positions)).any():
                short = map(pa.array, map(precision.narrowed, map(arrow.floats, (values, known))))
                positions = np.where(np.isnan(positions), arrow.positions_in(*short), positions)
        if not unseen_ok and (unseen := present & np.isnan(positions)).any():
            raise GradwoodError(
                f"The target {piece.name!r} is {piece.cell_at(int(unseen.argmax()))}, which is not "
                f"among the classes seen in training ({listed(self.classes)}). Fix or remove such "
                "rows."
            )
        return np.array(positions)

    def to_json(self) -> dict[str, Any]:
        notation = self.notation.to_json()
        del notation["name"], notation["kind"]
        record = {"name": self.name, "task": self.task, "classes": list(self.classes)}
        return record | {"decimal": None} | notation

    @classmethod
    def from_json(cls, record: Any) -> "Label":
        try:
            stored = msgspec.convert(record, _LabelRecord)
            notation = NumericColumn.from_json(record | {"name": ""})
            types = set(map(type, stored.classes))
            is_mixed = len(types) > 1 and types != {int, float}
            if is_mixed or (len(stored.classes) >= 2) != (stored.task in CLASS_TASKS):
                raise msgspec.ValidationError("its task and classes do not agree")
        except msgspec.ValidationError as error:
            raise GradwoodError(f"The model's label is damaged: {error}.") from error
        return cls(stored.name, stored.task, stored.classes, notation)


def integers_of(cells: arrow.RawColumn) -> arrow.Arrow | None:
    """Return a column as int64, if it is stored or written that way."""
    is_stored = cells.form == "number" and cells.stored_type == pa.int64()
    return cells.values if is_stored else cells.integers


def read_finite(scan: ColumnScan, notation: NumericColumn, advice: Advice = ()) -> Array:
    values = notation.read_all(scan, advice)
    if faults := scan.table.faults(lambda span: np.isinf(values[span])):
        raise GradwoodError(
            f"The target {scan.name!r} is infinite on {faults[0]}. Fix or empty that cell."
        )
    return values
