"""Finding cells among the categories that training saw, however another program saved them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradwood.runtime.arrays import Array
from gradwood.tables import numbers, precision
from gradwood.tables.cells import (
    Arrow,
    Cells,
    is_text,
    loose_keys,
    matches,
    positions_in,
    repeated,
    texts,
)
from gradwood.tables.column import VERSION

_PLAIN = r"^-?(?:0|[1-9]\d*)(?:\.\d+)?(?:e[-+]?\d+)?$"


def codes_of(cells: Cells, known: Arrow, version: int = VERSION) -> Array:
    """Return the position among the known categories of each distinct cell, or NaN.

    A cell with no exact match takes the one category, if there is only one, that is the same word
    in another letter case, or the same number: a frame or a spreadsheet holds 007 as 7. Text such
    as NA is a gap unless it is known.
    """
    keys, distinct = cells.keys, cells.distinct
    codes = positions_in(distinct.with_gaps(keys) if version > 1 else keys, known)
    if not (np.isnan(codes) & distinct.present()).any():
        return codes
    loosen = _as_numbers
    if is_text(cells.stored_type):
        loosen, keys = loose_keys, _respelled(keys, known)
    codes = np.where(np.isnan(codes), _sole_positions(loosen(keys), loosen(known)), codes)
    if version > 1 and np.isnan(codes[distinct.present()]).any() and matches(known, _PLAIN).all():
        stored = keys if loosen is _as_numbers else _machine_written(cells.keys)
        codes = np.where(np.isnan(codes), _sole_positions(*map(_narrowed, (stored, known))), codes)
    return codes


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
