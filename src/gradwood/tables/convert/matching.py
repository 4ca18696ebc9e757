"""Finding cells among the categories that training saw, however another program saved them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradwood.runtime.arrays import Array
from gradwood.tables.convert import precision
from gradwood.tables.schema.column import VERSION
from gradwood.tables.values import numbers
from gradwood.tables.values.arrow import (
    Arrow,
    Cells,
    caseless,
    is_text,
    loose_keys,
    matches,
    positions_in,
    repeated,
    texts,
)

_PLAIN = r"^-?(?:0|[1-9]\d*)(?:\.\d+)?(?:e[-+]?\d+)?$"


def codes_of(cells: Cells, known: Arrow, version: int = VERSION) -> Array:
    """Return the position among the known categories of each distinct cell, or NaN.

    A cell with no exact match takes the one category, if there is only one, that is the same word
    in another letter case, or the same number: a frame or a spreadsheet holds 007 as 7. Text such
    as NA is a gap unless it is known.
    """
    keys, distinct = cells.keys, cells.distinct
    codes = positions_in(distinct.with_gaps(keys) if version > 1 else keys, known)
    if not (unknown := np.isnan(codes) & distinct.present()).any():
        return codes
    keys, are_texts = keys.filter(unknown), is_text(cells.stored_type)
    if are_texts:
        found = _find_words(_respelled(keys, known), known)
    else:
        found = _sole_positions(_as_numbers(keys), _as_numbers(known))
    if version > 1 and all(matches(it, _PLAIN).all() for it in (known[:1], known)):
        narrow = _narrowed(_machine_written(keys) if are_texts else keys)
        found = np.where(np.isnan(found), _sole_positions(narrow, _narrowed(known)), found)
    codes = codes.copy()
    codes[unknown] = found
    return codes


def _find_words(keys: Arrow, known: Arrow) -> Array:
    near = pc.if_else(pc.is_in(caseless(known), caseless(keys)), known, None)
    return _sole_positions(loose_keys(keys), loose_keys(near))


def _machine_written(keys: Arrow) -> Arrow:
    """Keep the texts whose spelling is a program's choice, unlike that of the label 3.10."""
    return pc.if_else(matches(keys, r"^(?:true|false|-?[\d.]+e[-+]\d+|-?\d+\.\d{8,})$"), keys, None)


def _narrowed(keys: Arrow) -> Arrow:
    values = _as_numbers(keys).to_numpy(zero_copy_only=False)
    return pa.array(precision.narrowed(values), from_pandas=True)


def _sole_positions(values: Arrow, candidates: Arrow) -> Array:
    return positions_in(values, pc.if_else(repeated(candidates), None, candidates))


def _respelled(keys: Arrow, known: Arrow) -> Arrow:
    """Write plain whole numbers as the known ones are, if those are booleans or padded codes."""
    whole = pc.struct_field(pc.extract_regex(keys, r"^(?P<digits>0|[1-9]\d*)(?:\.0)?$"), "digits")
    if whole.null_count == len(whole):
        return keys
    widths = pc.unique(pc.binary_length(known)).to_pylist()
    if matches(known, "^(?:true|false)$").all():
        return pc.coalesce(
            texts(["false", "true"]).take(pc.index_in(whole, texts(["0", "1"]))), keys
        )
    if len(widths) == 1 and matches(known, r"^\d+$").all():
        return pc.coalesce(pc.utf8_lpad(whole, widths[0], "0"), keys)
    return keys


def _as_numbers(keys: Arrow) -> Arrow:
    values = np.where(matches(keys, "^true$"), 1, numbers.parse(keys, "."))
    return pa.array(np.where(matches(keys, "^false$"), 0, values), from_pandas=True)
