"""Finding cells among the categories that training saw, however another program saved them."""

import numpy as np
import pyarrow as pa

from gradwood.runtime.arrays import Array
from gradwood.tables.convert import precision
from gradwood.tables.values import arrow, numbers
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import Arrow, RawColumn, matches, texts

_PLAIN = r"^-?(?:0|[1-9]\d*)(?:\.\d+)?(?:e[-+]?\d+)?$"


def codes_of(cells: RawColumn, known: Arrow, is_version_1: bool = False) -> Array:
    """Return the position among the known categories of each distinct cell, or NaN.

    A cell with no exact match takes the one category, if there is only one, that is the same word
    in another letter case, or the same number: a frame or a spreadsheet holds 007 as 7. Text such
    as NA is missing unless it is a known category.
    """
    keys, distinct = cells.keys, cells.distinct
    codes = arrow.positions_in(keys if is_version_1 else distinct.with_null_spellings(keys), known)
    if not (unknown := np.isnan(codes) & distinct.present()).any():
        return codes
    keys, are_texts = keys.filter(unknown), arrow.is_text(cells.stored_type)
    if are_texts:
        nearest = _find_words(_respelled(keys, known), known)
    else:
        nearest = _unique_positions(_as_numbers(keys), _as_numbers(known))
    if not is_version_1 and matches(known[:1], _PLAIN).all() and matches(known, _PLAIN).all():
        narrow = _narrowed(_machine_written(keys) if are_texts else keys)
        nearest = np.where(np.isnan(nearest), _unique_positions(narrow, _narrowed(known)), nearest)
    codes = codes.copy()
    codes[unknown] = nearest
    return codes


def _find_words(keys: Arrow, known: Arrow) -> Array:
    near = pc.if_else(pc.is_in(arrow.caseless(known), arrow.caseless(keys)), known, None)
    return _unique_positions(arrow.loose_keys(keys), arrow.loose_keys(near))


def _machine_written(keys: Arrow) -> Arrow:
    """Keep the texts whose spelling is a program's choice, unlike that of the label 3.10."""
    return pc.if_else(matches(keys, r"^(?:true|false|-?[\d.]+e[-+]\d+|-?\d+\.\d{8,})$"), keys, None)


def _narrowed(keys: Arrow) -> Arrow:
    values = _as_numbers(keys).to_numpy(zero_copy_only=False)
    return pa.array(precision.narrowed(values), from_pandas=True)


def _unique_positions(values: Arrow, candidates: Arrow) -> Array:
    return arrow.positions_in(values, pc.if_else(arrow.repeated(candidates), None, candidates))


def _respelled(keys: Arrow, known: Arrow) -> Arrow:
    """Write plain integers as the known ones are, if those are booleans or padded codes."""
    digits = pc.struct_field(pc.extract_regex(keys, r"^(?P<digits>0|[1-9]\d*)(?:\.0)?$"), "digits")
    if digits.null_count == len(digits):
        return keys
    widths = pc.unique(pc.binary_length(known)).to_pylist()
    if matches(known, "^(?:true|false)$").all():
        return pc.coalesce(
            texts(["false", "true"]).take(pc.index_in(digits, texts(["0", "1"]))), keys
        )
    if len(widths) == 1 and matches(known, r"^\d+$").all():
        return pc.coalesce(pc.utf8_lpad(digits, widths[0], "0"), keys)
    return keys


def _as_numbers(keys: Arrow) -> Arrow:
    values = np.where(matches(keys, "^true$"), 1, numbers.parse(keys, "."))
    return pa.array(np.where(matches(keys, "^false$"), 0, values), from_pandas=True)
