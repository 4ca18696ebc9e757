"""The target column: its task, its classes in the user's own terms, and its values."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables import numbers
from gradwood.tables.categories import na_is_a_value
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
from gradwood.tables.matching import codes_of
from gradwood.tables.notation import decimal_mark, mark_to_save
from gradwood.tables.options import DECIMAL_MARKS
from gradwood.tables.reading import flat, numbers_in, numbers_of
from gradwood.tables.scan import Scan, first_distinct
from gradwood.tables.table import Divided, Table
from gradwood.tables.wording import listed, quoted

_FEW_NUMBERS = 20  # among no more than these, a word is another class
_MOST_CLASSES, _MOST_CLASSES_IF_ASKED = 1000, 10_000
_MOST_SPELLINGS = 10 * _MOST_CLASSES_IF_ASKED

_CLASS_TASKS = ("binary", "multiclass")


@dataclass(frozen=True)
class Label:
    name: str
    task: str
    classes: tuple[Any, ...] = ()  # sorted; all text, all booleans or all numbers
    decimal: str | None = None
    #: Whole numbers that no task was given for, sorted: they may be class codes after all.
    possible_classes: tuple[int, ...] = field(default=(), compare=False)

    def encode(self, table: Divided, unseen_ok: bool = False) -> Array:
        """Return each row's number or the position of its class: float64, NaN where it has none.

        A class that is not among `classes` is an error, or NaN if `unseen_ok`.
        """
        scan = flat(table.scan(self.name, "the target"))
        if not self.classes:
            return _finite(scan, numbers_in(scan, self._column))
        if not isinstance(self.classes[0], str | bool):
            decimal_mark(scan, self.decimal)
        return scan.values(lambda piece: self._positions(piece, scan.name, unseen_ok))

    def _positions(self, table: Table, name: str, unseen_ok: bool) -> Array:
        cells = table.cells(name)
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
                values = pa.array(numbers_of(table, name, self._column) + 0.0, from_pandas=True)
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

    @property
    def _column(self) -> Column:
        return Column(self.name, "numeric", decimal=self.decimal)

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


def infer_label(table: Divided, target: str, task: str | None = None) -> tuple[Label, list[str]]:
    """Return the label and notes on it. Any task but binary and multiclass takes numbers."""
    scan = flat(table.scan(target, "--target"))
    name, wants_numbers = scan.name, task is not None and task not in _CLASS_TASKS
    values, decimal = _numbers_if_any(scan, task)
    are_integers = not scan.any(lambda cells: _integers(cells) is None)
    if values is None:
        found = _distinct_text(scan)
    elif are_integers:
        found = np.sort(scan.distinct(_integers, _MOST_CLASSES_IF_ASKED + 1).to_numpy())
    else:
        found = _distinct_numbers(table, values)
    many = len(found) > _MOST_CLASSES_IF_ASKED
    count = f"more than {_MOST_CLASSES_IF_ASKED:,}" if many else f"{len(found):,}"
    if len(found) == 0:
        raise GradwoodError(f"The target {name!r} is empty in every row of {table.source.name}.")
    if len(found) == 1:
        only = quoted(found[0]) if values is None else f"{found[0]:.15g}"
        raise GradwoodError(
            f"The target {name!r} has only one value, {only}, in {table.source.name}. A model "
            "needs at least two to tell apart."
        )
    percent = []
    if values is not None and scan.any(numbers.has_percent_signs):
        percent = [f"The target {name!r} has percent signs: 50% is read, and predicted, as 0.5."]
    if wants_numbers:
        return Label(name, str(task), decimal=decimal), percent

    whole = values is not None and (are_integers or _are_whole(table, values))
    notes = [] if values is not None else _near_duplicates(name, found) + _likely_gaps(name, found)
    if task is None:
        declared = scan.like.form == "category"
        if values is not None and not declared and len(found) > 2:
            codes = whole and not percent and len(found) <= _MOST_CLASSES
            candidates = tuple(map(int, found)) if codes else ()
            return Label(name, "regression", (), decimal, candidates), percent
        task = "binary" if len(found) == 2 else "multiclass"
        if len(found) > _MOST_CLASSES and not declared:
            raise GradwoodError(
                f"The target {name!r} has {count} different values, such as "
                f"{listed(list(found[:3]))}. Give --task multiclass if they really are classes, "
                "or --task regression if they are numbers."
            )
    if task == "binary" and len(found) != 2:
        raise GradwoodError(
            f"--task binary needs a target with two values, and {name!r} has {count}. "
            "Give --task multiclass or --task regression, or leave it out."
        )
    if many:
        raise GradwoodError(
            f"Column {name!r} has {count} different values, which is the limit for classes. Merge "
            "the rare ones or, for numbers, use --task regression."
        )
    if values is None:
        return Label(name, task, tuple(found)), notes
    if scan.like.form == "text" and not are_integers:
        written = _distinct_text(scan)  # classes such as $5 or 5% keep their spelling
        if len(written) == len(found) and matches(texts(written), r"[^-+\d.,eE]").any():
            return Label(name, task, tuple(written)), notes
    return Label(name, task, tuple(map(int if whole else float, found)), decimal), notes


def _integers(cells: Cells) -> Arrow | None:
    """Return a column as int64, if it is stored or written that way."""
    stored = cells.form == "number" and cells.stored_type == pa.int64()
    return cells.values if stored else cells.integers


def _numbers_if_any(scan: Scan, task: str | None) -> tuple[Array | None, str | None]:
    """Return the target as numbers, with their decimal mark, or None if it is text."""
    form, stored = scan.like.form, scan.like.stored_type
    wants_numbers = task is not None and task not in _CLASS_TASKS
    if form != "text":
        numeric = form == "number" or pa.types.is_integer(stored) or pa.types.is_floating(stored)
        return _finite(scan, numbers_in(scan)) if numeric or wants_numbers else None, None
    if not wants_numbers and holds_codes(scan):
        return None, None
    if not scan.any(lambda cells: cells.integers is None):
        return scan.values(lambda piece: floats(piece.cells(scan.name).integers)), None

    def is_word(cells: Cells) -> Array:
        return cells.distinct.present() & ~cells.view(numbers.readings_of).is_number()

    if not wants_numbers and scan.any(is_word):
        written = scan.distinct(lambda cells: cells.distinct.text, _MOST_SPELLINGS)
        n_numbers = numbers.read_both_ways(written).is_number().sum()
        if task is not None or n_numbers <= max(_FEW_NUMBERS, 0.9 * len(written)):
            return None, None
    decimal = mark_to_save(scan)
    fix = ", or give --task multiclass if the target's values are classes"
    return _finite(scan, numbers_in(scan, fix=fix)), decimal


def _distinct_numbers(table: Divided, values: Array) -> Array:
    """Return the first numbers to appear, as many as there can be classes and one more, sorted."""
    found, most = pa.array([], pa.float64()), _MOST_CLASSES_IF_ASKED + 1
    for span in table.spans():
        if len(found) < most:  # adding 0.0 turns -0.0 into 0.0
            found = first_distinct(found, pa.array(values[span] + 0.0, from_pandas=True), most)
    every = pa.concat_arrays(table.workers.gather(found))
    return np.sort(pc.unique(every)[:most].to_numpy())


def _are_whole(table: Divided, values: Array) -> bool:
    fractions = any((np.floor(values[span]) < values[span]).any() for span in table.spans())
    return not any(table.workers.gather(fractions))


def _distinct_text(scan: Scan) -> Any:
    if pa.types.is_boolean(scan.like.stored_type):
        return sorted(scan.distinct(lambda cells: cells.values.cast(pa.bool_()), 2).to_pylist())
    with_na = na_is_a_value(scan)

    def written(cells: Cells) -> Arrow:
        return cells.distinct.with_gaps(cells.distinct.text) if with_na else cells.distinct.text

    text = scan.distinct(written, _MOST_SPELLINGS).sort()
    keys = category_keys(text)
    firsts = positions_in(pc.unique(keys), keys).astype(np.int64)
    return text.take(firsts).to_pylist()


def _near_duplicates(name: str, classes: list[Any]) -> list[str]:
    folded = Counter(str(value).casefold() for value in classes)
    alike = [value for value in classes if folded[str(value).casefold()] > 1]
    if not alike:
        return []
    return [
        f"The target {name!r} has classes that differ only in letter case, and are kept apart: "
        f"{listed(sorted(alike, key=str.casefold))}. Spell them alike if they mean the same."
    ]


def _likely_gaps(name: str, classes: list[Any]) -> list[str]:
    """A word or two among numbers make every value a class, which the user may not expect."""
    is_number = numbers.read_both_ways(texts(list(map(str, classes)))).is_number()
    words = [value for value, number in zip(classes, is_number, strict=True) if not number]
    if not 0 < len(words) < len(classes) - len(words):
        return []
    return [
        f"The target {name!r} has {listed(words, 4)} among its numbers, so each value is a class. "
        "Empty such cells if they stand for no label."
    ]


def _finite(scan: Scan, values: Array) -> Array:
    if faults := scan.table.faults(lambda span: np.isinf(values[span])):
        raise GradwoodError(
            f"The target {scan.name!r} is infinite on {faults[0]}. Mend or empty that cell."
        )
    return values
