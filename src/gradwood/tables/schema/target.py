"""The target column: its task, its classes in the user's own terms, and its values."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables.convert import durations, precision, sentinels, units
from gradwood.tables.convert.locale import decimal_mark, mark_to_save
from gradwood.tables.convert.matching import codes_of
from gradwood.tables.convert.parsers import flat, number_parser, numbers_in, numbers_of
from gradwood.tables.convert.words import text_of
from gradwood.tables.schema.categories import alike_words, keys_for, merge_spellings, na_is_a_value
from gradwood.tables.schema.column import Column
from gradwood.tables.schema.column_inference import holds_codes, holds_versions
from gradwood.tables.store.column_scan import Scan, first_distinct
from gradwood.tables.store.ranges import Extent, OverValues
from gradwood.tables.store.table import ShardedTable, Table
from gradwood.tables.values import numbers
from gradwood.tables.values.arrow import (
    MISSING,
    Arrow,
    Cells,
    category_keys,
    flags,
    floats,
    matches,
    positions_in,
    texts,
)
from gradwood.tables.values.options import DECIMAL_MARKS
from gradwood.tables.values.wording import counted, listed, quoted

_FEW_NUMBERS = 20  # among no more than these, a word is another class
_MAX_CLASSES, _MAX_CLASSES_IF_ASKED = 1000, 10_000
_MAX_SPELLINGS = 10 * _MAX_CLASSES_IF_ASKED

_CLASS_TASKS = ("binary", "multiclass")
_OPTIONAL_KEYS = ("unit", "currency", "duration", "missing_values", "percent", "low", "high")


@dataclass(frozen=True)
class Label:
    name: str
    task: str
    classes: tuple[Any, ...] = ()  # sorted; all text, all booleans or all numbers
    decimal: str | None = None
    #: Whole numbers that no task was given for, sorted: they may be class codes after all.
    possible_classes: tuple[int, ...] = field(default=(), compare=False)
    # As in a `Column`:
    unit: str = ""
    currency: str = ""
    duration: str = ""
    missing_values: tuple[float, ...] = ()
    percent: bool = False
    low: float | None = field(default=None, compare=False)  # to one digit, so as to be no row's own
    high: float | None = field(default=None, compare=False)

    def encode(self, table: ShardedTable, unseen_ok: bool = False) -> Array:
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
            are_whole = all(type(value) is int for value in self.classes)
            if stored is not None and are_whole and not self.missing_values:
                fitting = [value if abs(value) < 2**63 else None for value in self.classes]
                values, known = stored, pa.array(fitting, pa.int64())  # floats merge long ones
            else:  # adding 0.0 turns -0.0 into 0.0
                values = pa.array(numbers_of(table, name, self._column) + 0.0, from_pandas=True)
                known = pa.array(np.array(self.classes, float))
            positions, present = positions_in(values, known), flags(pc.is_valid(values))
            if pa.types.is_floating(values.type) and (present & np.isnan(positions)).any():
                short = (pa.array(precision.narrowed(floats(it))) for it in (values, known))
                positions = np.where(np.isnan(positions), positions_in(*short), positions)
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
        written = {key: getattr(self, key) for key in _OPTIONAL_KEYS}
        return Column(self.name, "numeric", decimal=self.decimal, **written)

    def to_json(self) -> dict[str, Any]:
        record = {"name": self.name, "task": self.task, "classes": list(self.classes)}
        written = {key: it for key, it in self._column.to_json().items() if key in _OPTIONAL_KEYS}
        return record | {"decimal": self.decimal} | written

    @classmethod
    def from_json(cls, record: Any) -> "Label":
        try:
            label = cls(record["name"], record["task"], tuple(record["classes"]), record["decimal"])
            written = {key: record[key] for key in _OPTIONAL_KEYS if key in record}
            column = Column.from_json({"name": "", "kind": "numeric", **written})
            label = replace(label, **{key: getattr(column, key) for key in written})
        except (KeyError, OverflowError, TypeError, ValueError) as error:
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


def infer_label(
    table: ShardedTable, target: str, task: str | None = None
) -> tuple[Label, list[str]]:
    """Return the label and notes on it. Any task but binary and multiclass takes numbers."""
    scan = flat(table.scan(target, "--target"))
    name, declared = scan.name, scan.like.form == "category"
    label, notes = _as_numbers(scan, task)
    values = None
    are_integers = not scan.any(lambda cells: _integers(cells) is None)
    if label is None:
        found, notes = _classes(scan)
    else:
        fix = ", or give --task multiclass if the target's values are classes"
        values = _finite(scan, numbers_in(scan, label._column, fix))
        if task != "multiclass" and not declared:
            values, gaps, rows = _without_sentinels(table, values)
            label = replace(label, missing_values=gaps)
            notes += [f"The target {name!r} {sentinels.note(gaps, rows)}"] if gaps else []
        if are_integers:
            found = np.sort(scan.distinct(_integers, _MAX_CLASSES_IF_ASKED + 1).to_numpy())
            found = found[~sentinels.are_among(found, label.missing_values)]
        else:
            found = _distinct_numbers(table, values)
    many = len(found) > _MAX_CLASSES_IF_ASKED
    count = f"more than {_MAX_CLASSES_IF_ASKED:,}" if many else f"{len(found):,}"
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
    whole = values is not None and (are_integers or _are_whole(table, values))
    scaled = label if label is None or values is None else _with_scale(label, scan, values)
    if scaled is not None and task is not None and task not in _CLASS_TASKS:
        return replace(scaled, task=task), notes + percent
    if task is None:
        if scaled is not None and not declared and (len(found) > 2 or scaled.duration):
            is_plain = whole and not (percent or scaled.unit or scaled.duration)
            codes = tuple(map(int, found)) if is_plain and len(found) <= _MAX_CLASSES else ()
            return replace(scaled, possible_classes=codes), notes + percent
        task = "binary" if len(found) == 2 else "multiclass"
        if len(found) > _MAX_CLASSES and not declared:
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
    if label is None:
        return Label(name, task, tuple(found)), notes
    if scan.like.form == "text" and not are_integers:
        written, _ = _classes(scan)  # classes such as $5 or 5% keep their spelling
        if len(written) == len(found) and matches(texts(written), r"[^-+\d.,eE]").any():
            return Label(name, task, tuple(written)), notes
    if pa.types.is_float32(scan.like.stored_type):
        found = precision.narrowed(found)
    return replace(label, task=task, classes=tuple(map(int if whole else float, found))), notes


def _integers(cells: Cells) -> Arrow | None:
    """Return a column as int64, if it is stored or written that way."""
    stored = cells.form == "number" and cells.stored_type == pa.int64()
    return cells.values if stored else cells.integers


def _as_numbers(scan: Scan, task: str | None) -> tuple[Label | None, list[str]]:
    """Return how to read the target as numbers, with notes, or None if it is text."""
    form, stored = scan.like.form, scan.like.stored_type
    label, wants_numbers = Label(scan.name, "regression"), task not in (None, *_CLASS_TASKS)
    if pa.types.is_duration(stored) and form == "number":
        return replace(label, duration=durations.FULL), []
    if form != "text":
        numeric = form == "number" or pa.types.is_integer(stored) or pa.types.is_floating(stored)
        return label if numeric or wants_numbers else None, []
    if not wants_numbers and (holds_codes(scan) or holds_versions(scan)):
        return None, []
    if not scan.any(lambda cells: cells.integers is None):
        return label, []

    written = scan.distinct(text_of, _MAX_SPELLINGS)
    readings = numbers.read_both_ways(written)
    is_number = readings.is_number()
    words, n_numbers = written.filter(~is_number), int(is_number.sum())
    notes = []
    if len(words) > n_numbers and (wants_numbers or (not task and len(written) > _FEW_NUMBERS)):
        unit, other = units.find_unit(scan, 1)
        if style := durations.find_style(scan, "" if other else unit):
            if np.isnan(durations.parse(written, style)).mean() < 0.5:
                return replace(label, duration=style), [_predicted_in(scan, "seconds")]
        elif unit and not other:
            decimal = mark_to_save(units.bare(scan, unit, False))
            return replace(label, unit=unit, decimal=decimal), [_predicted_in(scan, repr(unit))]
    is_mark = matches(words, f"{numbers.GAP_MARK}|^#[A-Z]")
    if not wants_numbers:
        # Digits with + and -, or a keypad's * and #, are symbols that may be classes.
        only_gaps = is_mark.all() and n_numbers >= max(2, len(words)) and task != "multiclass"
        mostly = not task and n_numbers > max(_FEW_NUMBERS, 0.9 * (len(written) - is_mark.sum()))
        if len(words) and not (only_gaps or mostly):
            return None, []
        are_classes = task == "multiclass" or (task == "binary" and n_numbers == 2)
        if are_classes and _spellings_differ(
            written.filter(is_number), readings.values(".")[is_number]
        ):
            return None, []
    if marks := sorted(words.filter(is_mark).to_pylist()):
        notes = [f"The target {scan.name!r} has {listed(marks, 4)} among its numbers: no label."]
    signs = pc.unique(units.currencies(written.filter(is_number))).drop_null().to_pylist()
    currency = signs[0] if len(signs) == 1 else ""
    return replace(label, decimal=mark_to_save(scan), currency=currency), notes


def _with_scale(label: Label, scan: Scan, values: Array) -> Label:
    """Record what tells whether a later file has lost or gained percent signs."""
    extent = reduce(Extent.merge, _over_values(scan.table, values)(Extent.of))
    if scan.any(numbers.has_percent_signs):
        label = replace(label, percent=2 * scan.count(numbers.percent_signs) > extent.present)
    if label.percent:  # a cell that has lost its sign must not widen the range
        parse = number_parser(scan)
        extent = scan.fold(
            lambda cells: Extent.of(parse(cells).values[numbers.percent_signs(cells)]), Extent.merge
        )
    if not extent.present:
        return label
    low = Context(1, ROUND_FLOOR).create_decimal(str(extent.low))
    high = Context(1, ROUND_CEILING).create_decimal(str(extent.high))
    return replace(label, low=float(low), high=float(high))


def _predicted_in(scan: Scan, unit: str) -> str:
    return f"The target {scan.name!r} is read, and predicted, as numbers in {unit}."


def _spellings_differ(written: Arrow, values: Array) -> bool:
    """Tell whether one number stands for two labels, as it does for 3.1 and 3.10."""
    plain = pc.replace_substring_regex(written, r"^\+|[.,]0*$", "")
    return len(pc.unique(plain)) > len(np.unique(values))


def _over_values(table: ShardedTable, values: Array) -> OverValues:
    def over_values(ask: Callable[[Array], Any]) -> list[Any]:
        own = [ask(values[span]) for span in table.spans()]
        return [answer for answers in table.workers.gather(own) for answer in answers]

    return over_values


def _without_sentinels(table: ShardedTable, values: Array) -> tuple[Array, tuple[float, ...], int]:
    """Return the values with NaN for codes such as -999, those codes, and their rows."""
    over_values = _over_values(table, values)
    gaps = sentinels.find(reduce(Extent.merge, over_values(Extent.of)), over_values)
    if not gaps:
        return values, (), 0
    left = table.allocate(len(table), np.float64)
    for span in table.spans():
        left[span] = sentinels.without(values[span], gaps)
    return left, gaps, sum(over_values(lambda it: int(sentinels.are_among(it, gaps).sum())))


def _distinct_numbers(table: ShardedTable, values: Array) -> Array:
    """Return the first numbers to appear, as many as there can be classes and one more, sorted."""
    found, most = pa.array([], pa.float64()), _MAX_CLASSES_IF_ASKED + 1
    for span in table.spans():
        if len(found) < most:  # adding 0.0 turns -0.0 into 0.0
            found = first_distinct(found, pa.array(values[span] + 0.0, from_pandas=True), most)
    every = pa.concat_arrays(table.workers.gather(found))
    return np.sort(pc.unique(every)[:most].to_numpy())


def _are_whole(table: ShardedTable, values: Array) -> bool:
    fractions = any((np.floor(values[span]) < values[span]).any() for span in table.spans())
    return not any(table.workers.gather(fractions))


def _classes(scan: Scan) -> tuple[Any, list[str]]:
    """Return the classes of a target that is not read as numbers, and notes on them."""
    if pa.types.is_boolean(scan.like.stored_type):
        return sorted(scan.distinct(lambda cells: cells.values.cast(pa.bool_()), 2).to_pylist()), []
    with_na, subject, notes = na_is_a_value(scan), f"The target {scan.name!r}", []

    def written(cells: Cells) -> Arrow:
        return cells.distinct.with_gaps(cells.distinct.text) if with_na else cells.distinct.text

    text = scan.distinct(written, _MAX_SPELLINGS).sort()
    keys = category_keys(text)
    levels = pc.unique(keys)
    if scan.like.form == "text" and alike_words(levels):
        levels, _, merged = merge_spellings(levels, scan.count_each(keys_for(scan), levels))
        notes.append(
            f"{subject} has spellings that differ only in letter case or a full stop, in "
            f"{counted(merged, 'row')}; each counts as the commonest one."
            if merged
            else f"{subject} has classes that differ only in letter case. They look like codes, "
            f"and are kept apart: {listed(alike_words(levels))}."
        )
    classes = text.take(positions_in(levels, keys).astype(np.int64))
    if scan.like.form == "text":
        if gaps := [it for it in classes.to_pylist() if it in MISSING]:
            notes.append(f"{subject} has {listed(gaps)} as a class. Only nulls count as no label.")
        if numbers.are_versions(classes):
            notes.append(
                f"{subject} is spelled like versions, such as 3.9 and 3.10, so each is a class. "
                "--task regression reads them as numbers."
            )
        notes += _likely_gaps(scan.name, classes.to_pylist())
    return classes.to_pylist(), notes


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
