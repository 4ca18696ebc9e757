"""Which categories a column has: its levels, their spellings, and which are too rare to keep."""

from collections.abc import Callable
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradwood.runtime.arrays import Array
from gradwood.tables.convert.matching import codes_of
from gradwood.tables.schema import id_detection
from gradwood.tables.schema.column import CONSTANT, EMPTY, Column
from gradwood.tables.store import distinct_count
from gradwood.tables.store.column_scan import Scan
from gradwood.tables.values.arrow import (
    Arrow,
    Cells,
    caseless,
    flags,
    is_text,
    loose_keys,
    matches,
    repeated,
    texts,
)
from gradwood.tables.values.wording import counted, listed

MAX_CATEGORIES = 2**18  # that are kept
_MAX_DIFFERENT = 2**24  # past this, counting cannot tell which are the commonest
_SHORT_SCALE = 32  # levels; a longer list may have been made from other rows' names
_INITIALS = {"y", "n", "no", "m", "f", "t"}  # whose case means nothing, unlike that of A and a

#: Gives the category of each of a piece's distinct cells, or null for a gap.
Keys = Callable[[Cells], Arrow]


def infer_categories(scan: Scan, min_level_rows: int, forced: bool) -> tuple[Column, list[str]]:
    """Return a column as categories, and notes. One that is not `forced` may be an identifier."""
    name, keys = scan.name, keys_for(scan)
    levels = scan.distinct(keys, MAX_CATEGORIES + 1)
    n_values = scan.count(lambda cells: flags(pc.is_valid(keys(cells))))
    missing = scan.table.total - n_values
    if n_values == 0:
        return Column.ignored(name, EMPTY), []
    if len(levels) == 1 and not missing:
        return Column.ignored(name, CONSTANT), []
    different: float = len(levels)
    if too_many := different > MAX_CATEGORIES:
        different = scan.tally(
            lambda cells: distinct_count.of_text(keys(cells).drop_null())
        ).different
    why = id_detection.why_text_is_useless(name, levels, different / n_values, n_values)
    if why and not forced:
        return Column.ignored(name, why), []
    if different > _MAX_DIFFERENT:
        return Column.ignored(name, f"has more than {_MAX_DIFFERENT:,} categories"), []

    scale = None if forced or too_many else _declared_scale(scan)
    if scale is not None:
        levels = scale
    else:
        levels = (scan.commonest(keys, MAX_CATEGORIES) if too_many else levels).sort()
    counts = scan.count_each(keys, levels)
    notes, merged = [], 0
    if scan.like.form == "text":
        levels, counts, merged = merge_spellings(levels, counts)
    kept = counts >= min_level_rows
    if scale is not None and (len(scale) <= _SHORT_SCALE or kept[counts > 0].all()):
        kept |= counts == 0  # these names come from the declaration alone
    if not counts[kept].any():
        return Column.ignored(name, f"has no category with {min_level_rows:,} rows or more"), []

    known = levels.filter(kept)
    if merged:
        notes.append(
            f"Column {name!r} has spellings that differ only in letter case or a full stop, in "
            f"{counted(merged, 'row')}; each counts as the commonest one."
        )
    elif scan.like.form == "text" and (alike := alike_words(known)):
        notes.append(
            f"Column {name!r} has categories that differ only in letter case. They look like "
            f"codes, and are kept apart: {listed(alike, 4)}."
        )
    rare = 0
    if min_level_rows > 1 and (too_many or not kept.all()):
        rare = scan.count(lambda it: np.isnan(codes_of(it, known)) & it.distinct.present())
    bucket = scale is None and rare >= min_level_rows
    if too_many and kept.all():
        notes.append(
            f"Column {name!r} has more than {MAX_CATEGORIES:,} categories. That many of the "
            f"commonest are kept, and the rest count as {'rare' if bucket else 'missing'}."
        )
    # Left out of training, a row of a level that was only just kept would have been unseen too.
    unseen = rare + int(counts[counts == min_level_rows].sum()) if rare else 0
    return Column(
        name,
        "categorical",
        missing=missing,
        categories=tuple(known.to_pylist()),
        ranks=() if scale is None else tuple(np.flatnonzero(kept).tolist()),
        bucket=bucket,
        rare=rare,
        unseen_share=round(unseen / scan.table.total, 4),
    ), notes


def keys_for(scan: Scan) -> Keys:
    """Return what reads each piece of a column as categories."""
    if not na_is_a_value(scan):
        return lambda cells: cells.keys
    return lambda cells: cells.distinct.with_gaps(cells.keys)


def na_is_a_value(scan: Scan) -> bool:
    """Tell whether text such as NA or null is meant as it is written, and not as a gap."""
    if not is_text(scan.like.stored_type):
        return False
    if scan.like.form == "category":
        return True
    if not scan.source.typed:
        return False
    spellings = scan.distinct(lambda cells: cells.distinct.gaps, 2).to_pylist()
    if not spellings or not scan.any(lambda cells: cells.distinct.present()):
        return False
    if scan.any(lambda cells: cells.values.null_count):  # the source has its own way to say so
        return True

    def is_no_code(cells: Cells) -> Array:
        text = cells.distinct.text.drop_null()
        return ~matches(text, "^[A-Z]{2,5}$") | matches(text, "^(?:YES|TRUE|FALSE)$")

    return spellings == ["NA"] and not scan.any(is_no_code)  # as among EU and APAC


def alike_words(levels: Arrow) -> list[str]:
    """Return the levels that differ from another only in letter case or a full stop."""
    levels = levels.filter(repeated(caseless(levels)))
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


def _case_matters(levels: Arrow, alike: list[str]) -> bool:
    """Tell codes, such as the genotypes AA, Aa and aa, from words that were typed carelessly."""
    stems = {word.rstrip(".") for word in alike}
    lower = {stem.lower() for stem in stems}
    if len(lower) == len(stems):
        return False
    if lower <= _INITIALS:
        return len(lower) == 1 and len(alike) == len(levels)  # m and M are all that there is
    return max(map(len, lower)) < 3 or matches(levels, r"\p{Ll}\p{Lu}").mean() > 0.4


def _declared_scale(scan: Scan) -> Arrow | None:
    """Return an ordered category's levels from lowest to highest, if all its parts agree."""
    kind = scan.like.values.type
    if not (pa.types.is_dictionary(kind) and kind.ordered):
        return None

    def declared(cells: Cells) -> list[list[str]]:
        scales: list[Arrow] = []
        for chunk in getattr(cells.values, "chunks", [cells.values]):
            if not any(map(chunk.dictionary.equals, scales)):
                scales.append(chunk.dictionary)
        keys = (it.distinct.with_gaps(it.keys) for it in map(Cells, scales))
        return [pc.unique(it).drop_null().to_pylist() for it in keys]

    scales = dict.fromkeys(tuple(scale) for own in scan.each(declared) for scale in own)
    order: TopologicalSorter[str] = TopologicalSorter()
    for scale in scales:
        for level in scale[:1]:
            order.add(level)
        for lower, higher in pairwise(scale):
            order.add(higher, lower)
    try:
        return texts(list(order.static_order()))
    except CycleError:
        return None
