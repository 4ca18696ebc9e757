"""The target column: its task, its classes in the user's own terms, and its values."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables import numbers
from gradwood.tables.cells import (
    Arrow,
    Cells,
    category_keys,
    flags,
    floats,
    matches,
    positions_in,
    texts,
)
from gradwood.tables.column import Column
from gradwood.tables.inference import holds_codes
from gradwood.tables.names import listed, quoted
from gradwood.tables.options import DECIMAL_MARKS
from gradwood.tables.reading import codes_of, flat_cells, numbers_of, parse_numbers
from gradwood.tables.table import Table

MOST_WHOLE_CLASSES = 20  # more distinct whole numbers than this are a quantity
MOST_CLASSES = 1000  # unless --task multiclass insists

_CLASS_TASKS = ("binary", "multiclass")


@dataclass(frozen=True)
class Label:
    name: str
    task: str
    classes: tuple[Any, ...] = ()  # sorted; all text, all booleans or all numbers
    decimal: str | None = None

    def encode(self, table: Table, unseen_ok: bool = False) -> Array:
        """Return each row's number or the position of its class: float64, NaN where it has none.

        A class that is not among `classes` is an error, or NaN if `unseen_ok`.
        """
        name = table.source.find(self.name, "the target")
        if not self.classes:
            return _finite(table, name, self._numbers(table, name))
        cells = flat_cells(table, name)
        if isinstance(self.classes[0], str | bool):
            known = category_keys(texts([str(value) for value in self.classes]))
            positions = codes_of(cells, known)[cells.distinct.rows]
            present = cells.distinct.present()[cells.distinct.rows]
        else:
            stored = _integers(cells)
            if stored is not None and all(type(value) is int for value in self.classes):
                fitting = [value if abs(value) < 2**63 else None for value in self.classes]
                values, known = stored, pa.array(fitting, pa.int64())  # floats merge long ones
            else:  # adding 0.0 turns -0.0 into 0.0
                values = pa.array(self._numbers(table, name) + 0.0, from_pandas=True)
                known = pa.array(np.array(self.classes, float))
            positions, present = positions_in(values, known), flags(pc.is_valid(values))
        unseen = present & np.isnan(positions)
        if unseen.any() and not unseen_ok:
            row = int(np.argmax(unseen))
            raise GradwoodError(
                f"The target {name!r} is {quoted(cells.values[row].as_py())} on "
                f"{table.where(row)}, which is not among the classes seen in training "
                f"({listed(self.classes)}). Mend or remove such rows."
            )
        return np.array(positions)

    def _numbers(self, table: Table, name: str) -> Array:
        return numbers_of(table, name, Column(name, "numeric", decimal=self.decimal))

    def to_json(self) -> dict[str, Any]:
        classes = list(self.classes)
        return {"name": self.name, "task": self.task, "classes": classes, "decimal": self.decimal}

    @classmethod
    def from_json(cls, record: Any) -> "Label":
        try:
            label = cls(record["name"], record["task"], tuple(record["classes"]), record["decimal"])
        except (KeyError, TypeError) as error:
            raise GradwoodError(f"The model's label is damaged: {error}.") from error
        types = set(map(type, label.classes))
        if not (
            isinstance(label.name, str)
            and isinstance(label.task, str)
            and label.decimal in (None, *DECIMAL_MARKS)
            and any(types <= allowed for allowed in ({str}, {bool}, {int, float}))
            and (len(label.classes) >= 2) == (label.task in _CLASS_TASKS)
        ):
            raise GradwoodError("The model's label is damaged: its task and classes do not agree.")
        return label


def infer_label(table: Table, target: str, task: str | None = None) -> tuple[Label, list[str]]:
    """Return the label and notes on it. Any task but binary and multiclass takes numbers."""
    name = table.source.find(target, "--target")
    wants_numbers = task is not None and task not in _CLASS_TASKS
    values, decimal = _numbers_if_any(table, name, task)
    cells = table.cells(name)
    if values is None:
        found = _distinct_text(table, name)
    elif (stored := _integers(cells)) is not None:
        found = np.sort(pc.unique(stored).drop_null().to_numpy())
    else:
        found = np.unique(values[~np.isnan(values)])
    if len(found) == 0:
        raise GradwoodError(f"The target {name!r} is empty in every row of {table.source.name}.")
    if len(found) == 1:
        only = quoted(found[0]) if values is None else f"{found[0]:.15g}"
        raise GradwoodError(
            f"The target {name!r} has only one value, {only}, in {table.source.name}. A model "
            "needs at least two to tell apart."
        )
    if wants_numbers:
        return Label(name, str(task), decimal=decimal), []

    whole = values is not None and bool((np.floor(found) == found).all())
    notes = [] if values is not None else _near_duplicates(name, list(found))
    if task is None:
        few = values is None or (whole and len(found) <= MOST_WHOLE_CLASSES)
        task = "binary" if len(found) == 2 else "multiclass" if few else "regression"
        if whole:
            other = "multiclass" if task == "regression" else "regression"
            notes.append(
                f"The target {name!r} has {len(found):,} distinct whole numbers, so the task is "
                f"{task}; --task {other} gives the other reading."
            )
        if task == "regression":
            return Label(name, task, decimal=decimal), notes
        if len(found) > MOST_CLASSES:
            raise GradwoodError(
                f"The target {name!r} has {len(found):,} different values, such as "
                f"{listed(list(found[:3]))}. Give --task multiclass if they really are classes, "
                "or --task regression if they are numbers."
            )
    if task == "binary" and len(found) != 2:
        raise GradwoodError(
            f"--task binary needs a target with two values, and {name!r} has {len(found):,}. "
            "Give --task multiclass or --task regression, or leave it out."
        )
    if values is None:
        return Label(name, task, tuple(found)), notes
    if cells.form == "text" and cells.integers is None:
        written = _distinct_text(table, name)  # classes such as $5 or 5% keep their spelling
        if len(written) == len(found) and matches(texts(written), r"[^-+\d.,eE]").any():
            return Label(name, task, tuple(written)), notes
    return Label(name, task, tuple(map(int if whole else float, found)), decimal), notes


def _integers(cells: Cells) -> Arrow | None:
    """Return a column as int64, if it is stored or written that way."""
    return cells.values if cells.values.type == pa.int64() else cells.integers


def _numbers_if_any(table: Table, name: str, task: str | None) -> tuple[Array | None, str | None]:
    """Return the target as numbers, with their decimal mark, or None if it is text."""
    cells = flat_cells(table, name)
    wants_numbers = task is not None and task not in _CLASS_TASKS
    if cells.form == "number" or (wants_numbers and cells.form != "text"):
        return _finite(table, name, numbers_of(table, name)), None
    if cells.form != "text":
        stored = cells.stored_type
        numeric = pa.types.is_integer(stored) or pa.types.is_floating(stored)
        return _finite(table, name, numbers_of(table, name)) if numeric else None, None
    if not wants_numbers and holds_codes(table, cells):
        return None, None
    if cells.integers is not None:
        return floats(cells.integers), None

    distinct = cells.distinct
    readings = numbers.read_both_ways(distinct.text)
    is_number = readings.is_number()
    if not wants_numbers:
        quantity = task is None and is_number.sum() > max(MOST_WHOLE_CLASSES, 0.9 * len(is_number))
        if not quantity and (distinct.present() & ~is_number).any():
            return None, None
    decimal = parse_numbers(table, name, readings).convention
    fix = ", or give --task multiclass if the target's values are classes"
    values = numbers_of(table, name, Column(name, "numeric", decimal=decimal), fix)
    return _finite(table, name, values), decimal


def _distinct_text(table: Table, name: str) -> Any:
    cells = table.cells(name)
    if pa.types.is_boolean(cells.stored_type):
        return sorted(pc.unique(cells.values).drop_null().to_pylist())
    text = cells.distinct.text.drop_null().sort()
    keys = category_keys(text)
    firsts = positions_in(pc.unique(keys), keys).astype(np.int64)
    return text.take(firsts).to_pylist()


def _near_duplicates(name: str, classes: list[Any]) -> list[str]:
    folded = Counter(str(value).casefold() for value in classes)
    alike = [value for value in classes if folded[str(value).casefold()] > 1]
    if not alike:
        return []
    return [f"The target {name!r} has classes that differ only in letter case: {listed(alike)}."]


def _finite(table: Table, name: str, values: Array) -> Array:
    if (infinite := np.isinf(values)).any():
        raise GradwoodError(
            f"The target {name!r} is infinite on {table.where(int(np.argmax(infinite)))}. "
            "Mend or empty that cell."
        )
    return values
