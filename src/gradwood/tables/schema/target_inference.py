"""Inferring the target's task, and its classes or the notation of its numbers."""

from collections.abc import Callable
from dataclasses import replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Any

import numpy as np
import pyarrow as pa

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.tables.convert import durations, locale, parsers, percent, precision, sentinels, units
from gradwood.tables.schema import categories
from gradwood.tables.schema.kinds.numeric import NumericColumn
from gradwood.tables.schema.target import CLASS_TASKS, Label, integers_of, read_finite
from gradwood.tables.store.column_scan import ColumnScan, extend_distinct
from gradwood.tables.store.ranges import NumberSummary, summarize
from gradwood.tables.store.table import ShardedTable
from gradwood.tables.values import arrow, numbers
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import Arrow, RawColumn, matches, texts
from gradwood.tables.values.wording import listed, quoted

_FEW_NUMBERS = 20  # among no more than these, a word is another class
_MAX_CLASSES, _MAX_CLASSES_IF_ASKED = 1000, 10_000
_MAX_SPELLINGS = 10 * _MAX_CLASSES_IF_ASKED
_MULTICLASS, _REGRESSION = Option("task", "multiclass"), Option("task", "regression")


def infer_label(
    table: ShardedTable, target: str, task: str | None = None
) -> tuple[Label, list[str]]:
    """Return the label and notes on it. Any task but binary and multiclass takes numbers."""
    scan = ColumnScan.flat(table, target, Option("target"))
    notation, notes = _find_notation(scan, task)
    if notation is None:
        classes, notes = _text_classes(scan)
        _require_two_values(scan, classes, quoted)
        label = Label(scan.name, _class_task(scan, classes, task), tuple(classes))
    else:
        label = _numeric_label(scan, notation, task, notes)
    return label, [f"The target {scan.name!r} {note}" for note in notes]


def _numeric_label(
    scan: ColumnScan, notation: NumericColumn, task: str | None, notes: list[str]
) -> Label:
    table, declared = scan.table, scan.form == "category"
    advice = ", or give ", _MULTICLASS, " if the target's values are classes"
    values = read_finite(scan, notation, advice)
    summary, may_have_codes = summarize(table.over(values)), task != "multiclass" and not declared
    if may_have_codes and (codes := sentinels.find(summary, table.over(values))):
        notation = replace(notation, missing_values=codes)
        before, summary = summary, summarize(table.over(values := notation.read_all(scan)))
        notes.append(sentinels.note(codes, summary.n_missing - before.n_missing))
    if are_integers := not scan.any(lambda cells: integers_of(cells) is None):
        distinct = np.sort(scan.distinct(_MAX_CLASSES_IF_ASKED + 1, integers_of).to_numpy())
        distinct = distinct[~sentinels.are_among(distinct, notation.missing_values)]
    else:
        distinct = _distinct_numbers(table, values)
    _require_two_values(scan, distinct, "{:.15g}".format)

    is_quantity = not declared and (len(distinct) > 2 or notation.duration)
    if task not in CLASS_TASKS and (task is not None or is_quantity):
        if has_signs := scan.any(numbers.has_percent_signs):
            notes.append("has percent signs: 50% is read, and predicted, as 0.5.")
        is_plain = summary.integral and not (has_signs or notation.unit or notation.duration)
        may_be_classes = task is None and is_plain and len(distinct) <= _MAX_CLASSES
        notation = _with_range(notation, scan, summary, has_signs)
        possible_classes = tuple(map(int, distinct)) if may_be_classes else ()
        return Label(scan.name, task or "regression", (), notation, possible_classes)
    task = _class_task(scan, distinct, task)
    if scan.form == "text" and not are_integers:
        written, _ = _text_classes(scan)  # classes such as $5 or 5% keep their spelling
        if len(written) == len(distinct) and matches(texts(written), r"[^-+\d.,eE]").any():
            return Label(scan.name, task, tuple(written))
    if pa.types.is_float32(scan.stored_type):
        distinct = precision.narrowed(distinct)
    return Label(
        scan.name, task, tuple(map(int if summary.integral else float, distinct)), notation
    )


def _require_two_values(scan: ColumnScan, values: Any, show: Callable[[Any], str]) -> None:
    subject, source = f"The target {scan.name!r}", scan.source.name
    if len(values) == 0:
        raise GradwoodError(f"{subject} is empty in every row of {source}.")
    if len(values) == 1:
        raise GradwoodError(
            f"{subject} has only one value, {show(values[0])}, in {source}. A model needs at least "
            "two to tell apart."
        )


def _class_task(scan: ColumnScan, classes: Any, task: str | None) -> str:
    """Return the task for these classes, or refuse their number."""
    too_many = len(classes) > _MAX_CLASSES_IF_ASKED
    count = f"more than {_MAX_CLASSES_IF_ASKED:,}" if too_many else f"{len(classes):,}"
    if task is None and len(classes) > _MAX_CLASSES and scan.form != "category":
        problem = f"has {count} different values, such as {listed(list(classes[:3]))}."
        advice = " if they really are classes, or ", _REGRESSION, " if they are numbers."
        raise GradwoodError(f"The target {scan.name!r} {problem} Give ", _MULTICLASS, *advice)
    if task == "binary" and len(classes) != 2:
        raise GradwoodError(
            Option("task", task),
            f" needs a target with two values, and {scan.name!r} has {count}. Give ",
            *(_MULTICLASS, " or ", _REGRESSION, ", or leave it out."),
        )
    if too_many:
        problem = f"has {count} different values, which is the limit for classes."
        raise scan.error(problem, " Merge the rare ones or, for numbers, use ", _REGRESSION, ".")
    return task or ("binary" if len(classes) == 2 else "multiclass")


def _find_notation(scan: ColumnScan, task: str | None) -> tuple[NumericColumn | None, list[str]]:
    """Return how to read the target as numbers, or None if it is text; and notes."""
    form, dtype = scan.form, scan.stored_type
    plain, wants_numbers = NumericColumn(""), task not in (None, *CLASS_TASKS)
    if pa.types.is_duration(dtype) and form == "number":
        return replace(plain, duration=durations.FULL), []
    if form != "text":
        numeric = form == "number" or pa.types.is_integer(dtype) or pa.types.is_floating(dtype)
        return plain if numeric or wants_numbers else None, []
    if not wants_numbers and categories.holds_codes(scan):
        return None, []
    if scan.has_only_integers():
        return plain, []

    written = scan.distinct(_MAX_SPELLINGS)
    readings = numbers.read_both_ways(written)
    is_number = readings.is_number()
    words, n_numbers = written.filter(~is_number), int(is_number.sum())
    if len(words) > n_numbers and (wants_numbers or (not task and len(written) > _FEW_NUMBERS)):
        unit, other = units.find_unit(scan, 1)
        read_in = "is read, and predicted, as numbers in"
        if style := durations.find_style(scan, "" if other else unit):
            if np.isnan(durations.parse(written, style)).mean() < 0.5:
                return replace(plain, duration=style), [f"{read_in} seconds."]
        elif unit and not other:
            decimal = locale.mark_to_save(units.bare(scan, unit))
            return replace(plain, unit=unit, decimal=decimal), [f"{read_in} {unit!r}."]
    is_mark = matches(words, f"{numbers.MISSING_MARK}|^#[A-Z]")
    if not wants_numbers:
        # Digits with + and -, or a keypad's * and #, are symbols that may be classes.
        only_marks = is_mark.all() and n_numbers >= max(2, len(words)) and task != "multiclass"
        mostly = not task and n_numbers > max(_FEW_NUMBERS, 0.9 * (len(written) - is_mark.sum()))
        if len(words) and not (only_marks or mostly):
            return None, []
        if task == "multiclass" or (task == "binary" and n_numbers == 2):
            spellings = pc.replace_substring_regex(written.filter(is_number), r"^\+|[.,]0*$", "")
            if len(pc.unique(spellings)) > len(np.unique(readings.values(".")[is_number])):
                return None, []  # one number stands for two labels, as for 3.1 and 3.10
    marks = sorted(words.filter(is_mark).to_pylist())
    notes = [f"has {listed(marks, 4)} among its numbers: no label."] if marks else []
    signs = pc.unique(units.currencies(written.filter(is_number))).drop_null().to_pylist()
    currency = signs[0] if len(signs) == 1 else ""
    return replace(plain, decimal=locale.mark_to_save(scan), currency=currency), notes


def _with_range(
    notation: NumericColumn, scan: ColumnScan, summary: NumberSummary, has_signs: bool
) -> NumericColumn:
    """Record what tells whether a later file has lost or gained percent signs."""
    if has_signs and 2 * scan.count(numbers.percent_signs) > summary.n_values:
        notation = replace(notation, percent=True)
        # A cell that has lost its sign must not widen the range.
        summary = percent.summarize_signed(scan, parsers.number_parser(scan))
    if not summary.n_values:
        return notation
    low = Context(1, ROUND_FLOOR).create_decimal(str(summary.low))
    high = Context(1, ROUND_CEILING).create_decimal(str(summary.high))
    return replace(notation, low=float(low), high=float(high))


def _distinct_numbers(table: ShardedTable, values: Array) -> Array:
    """Return the first numbers to appear, as many as there can be classes and one more, sorted."""
    seen, limit = pa.array([], pa.float64()), _MAX_CLASSES_IF_ASKED + 1
    for span in table.spans():
        if len(seen) < limit:  # adding 0.0 turns -0.0 into 0.0
            seen = extend_distinct(seen, pa.array(values[span] + 0.0, from_pandas=True), limit)
    return np.sort(pc.unique(pa.concat_arrays(table.workers.gather(seen)))[:limit].to_numpy())


def _text_classes(scan: ColumnScan) -> tuple[list[Any], list[str]]:
    """Return the classes of a target that is not read as numbers, and notes on them."""
    if pa.types.is_boolean(scan.stored_type):
        return sorted(scan.distinct(2, lambda cells: cells.values.cast(pa.bool_())).to_pylist()), []
    with_na, notes = categories.na_is_a_value(scan), []

    def written(cells: RawColumn) -> Arrow:
        return cells.distinct.with_null_spellings(cells.text) if with_na else cells.text

    text = scan.distinct(_MAX_SPELLINGS, written).sort()
    keys = arrow.category_keys(text)
    levels = pc.unique(keys)
    if scan.form == "text" and categories.alike_words(levels):
        counts = scan.count_each(categories.keys_for(scan), levels)
        levels, _, respelled = categories.merge_spellings(levels, counts)
        notes.append(categories.spelling_note(levels, respelled, "classes", 8))
    classes = text.take(arrow.positions_in(levels, keys).astype(np.int64))
    if scan.form != "text":
        return classes.to_pylist(), []
    if missing := [name for name in classes.to_pylist() if name in arrow.MISSING]:
        notes.append(f"has {listed(missing)} as a class. Only nulls count as no label.")
    if numbers.are_versions(classes):
        notes.append(
            "is spelled like versions, such as 3.9 and 3.10, so each is a class. --task regression "
            "reads them as numbers."
        )
    words = classes.filter(~numbers.read_both_ways(classes).is_number()).to_pylist()
    if 0 < len(words) < len(classes) - len(words):
        notes.append(
            f"has {listed(words, 4)} among its numbers, so each value is a class. Empty such cells "
            "if they stand for no label."
        )
    return classes.to_pylist(), notes
