"""A column's categories: their spellings and order, and whether digits or NA are among them."""

from graphlib import CycleError, TopologicalSorter
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa

from gradwood.runtime.arrays import Array
from gradwood.tables.store.column_scan import CellValues, ColumnScan
from gradwood.tables.values import arrow, numbers
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import Arrow, RawColumn, loose_keys, matches, repeated
from gradwood.tables.values.wording import counted, listed

MAX_CATEGORIES = 2**18  # that are kept
_MAX_VERSIONS = 200
_INITIALS = {"y", "n", "no", "m", "f", "t"}  # whose case means nothing, unlike that of A and a


def holds_codes(scan: ColumnScan) -> bool:
    """Tell whether a column of text has digits that are labels rather than quantities."""

    def only_digits(cells: RawColumn) -> bool | None:  # None if all are null
        return pc.all(pc.ascii_is_decimal(cells.values)).as_py()

    # Whoever stored digits as text meant them as text, unless an "NA" or a space among them forced
    # it, or the entire table was read as text.
    table = scan.table
    if scan.source.typed and set(scan.each(only_digits)) - {None} == {True}:
        all_text = all(table.dtype_sample(name).form == "text" for name in table.names)
        if not (all_text and scan.source.decimal_marks):
            return True
    is_padded = scan.any(lambda cells: cells.integers is None and matches(cells.text, numbers.CODE))
    return is_padded or holds_versions(scan)


def holds_versions(scan: ColumnScan) -> bool:
    """Tell whether a column of text has labels such as 3.9 and 3.10."""
    if scan.has_only_integers():
        return False
    written = scan.distinct(_MAX_VERSIONS + 1)
    return len(written) <= _MAX_VERSIONS and numbers.are_versions(written)


def keys_for(scan: ColumnScan) -> CellValues:
    """Return what gives the category of each distinct cell, or null if it is missing."""
    return _keys_with_na if na_is_a_value(scan) else lambda cells: cells.keys


def _keys_with_na(cells: RawColumn) -> Arrow:
    return cells.distinct.with_null_spellings(cells.keys)


def na_is_a_value(scan: ColumnScan) -> bool:
    """Tell whether text such as NA or null is meant as it is written, and not as missing."""
    if not arrow.is_text(scan.stored_type):
        return False
    if scan.form == "category":
        return True
    if not scan.source.typed:
        return False
    spellings = scan.distinct(2, lambda cells: cells.distinct.null_spellings).to_pylist()
    if not spellings or not scan.any(lambda cells: cells.distinct.present()):
        return False
    if scan.any(lambda cells: cells.values.null_count > 0):  # the source writes missing as null
        return True

    def is_no_code(cells: RawColumn) -> Array:
        text = cells.text.drop_null()
        return ~matches(text, "^[A-Z]{2,5}$") | matches(text, "^(?:YES|TRUE|FALSE)$")

    return spellings == ["NA"] and not scan.any(is_no_code)  # as among EU and APAC


def alike_words(levels: Arrow) -> list[str]:
    """Return the levels that differ from another only in letter case or a full stop."""
    levels = levels.filter(repeated(arrow.caseless(levels)))
    return sorted(levels.filter(repeated(loose_keys(levels))).to_pylist(), key=str.casefold)


def merge_spellings(levels: Arrow, counts: Array) -> tuple[Arrow, Array, int]:
    """Keep the commonest spelling of each word, which `codes_of` then finds for the others.

    Return those levels, their rows in any spelling, and the rows that were spelled otherwise.
    """
    if not (alike := alike_words(levels)) or _case_matters(levels, alike):
        return levels, counts, 0
    words = pc.dictionary_encode(loose_keys(levels)).indices.to_numpy()
    order = np.lexsort((-counts, words))
    usual = np.sort(order[np.diff(words[order], prepend=-1) > 0])
    totals = np.bincount(words, counts).astype(np.int64)[words[usual]]
    return levels.take(usual), totals, int(totals.sum() - counts[usual].sum())


def spelling_note(levels: Arrow, respelled: int, noun: str = "categories", limit: int = 4) -> str:
    """Return what follows a column's name in the note on `merge_spellings`, or ""."""
    if respelled:
        return (
            "has spellings that differ only in letter case or a full stop, in "
            f"{counted(respelled, 'row')}; each counts as the commonest one."
        )
    if not (alike := alike_words(levels)):
        return ""
    return (
        f"has {noun} that differ only in letter case. They look like codes, and are kept apart: "
        f"{listed(alike, limit)}."
    )


def _case_matters(levels: Arrow, alike: list[str]) -> bool:
    """Tell codes, such as the genotypes AA, Aa and aa, from words that were typed carelessly."""
    stems = {word.rstrip(".") for word in alike}
    lower = {stem.lower() for stem in stems}
    if len(lower) == len(stems):
        return False
    if lower <= _INITIALS:
        return len(lower) == 1 and len(alike) == len(levels)  # m and M are all that there is
    return max(map(len, lower)) < 3 or matches(levels, r"\p{Ll}\p{Lu}").mean() > 0.4


def declared_order(scan: ColumnScan) -> Arrow | None:
    """Return an ordered category's levels from lowest to highest, if all its parts agree."""
    kind = scan.cells.values.type
    if not (pa.types.is_dictionary(kind) and kind.ordered):
        return None

    def declared(cells: RawColumn) -> list[list[str]]:
        scales: list[Arrow] = []
        for chunk in getattr(cells.values, "chunks", [cells.values]):
            if not any(map(chunk.dictionary.equals, scales)):
                scales.append(chunk.dictionary)
        levels = map(_keys_with_na, map(RawColumn, scales))
        return [pc.unique(keys).drop_null().to_pylist() for keys in levels]

    scales = dict.fromkeys(map(tuple, chain.from_iterable(scan.each(declared))))
    order: TopologicalSorter[str] = TopologicalSorter()
    for scale in scales:
        for level in scale[:1]:
            order.add(level)
        for lower, higher in pairwise(scale):
            order.add(higher, lower)
    try:
        return arrow.texts(list(order.static_order()))
    except CycleError:
        return None
