"""Telling text, whose values share words, from categories and from identifiers."""

import re
from collections import Counter

from gradwood.tables.schema.categories import MAX_CATEGORIES, declared_order
from gradwood.tables.schema.id_detection import is_named_for_codes
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.text.terms import UNSPACED, cleaned, words_of
from gradwood.tables.values.arrow import is_text

_MIN_DISTINCT, _PROBE = 20, 1000
_MAX_ROWS_PER_TEXT = 100  # with more, each text can be learnt as a category
_BREAK = re.compile(r"\w[\s|,;/_]+\w")  # not the marks of an address or a code, as in a-1 or a@b.c
_LETTER = re.compile(r"[^\W\d]")


def holds_text(scan: ColumnScan) -> bool:
    """Tell whether there are many values, and many have a word that only some others have."""
    if not is_text(scan.stored_type) or is_named_for_codes(scan.name):
        return False
    values = scan.distinct(_PROBE)
    if len(values) < _MIN_DISTINCT or declared_order(scan) is not None:
        return False
    texts = cleaned(values).to_pylist()
    if 4 * sum(bool(_BREAK.search(text) or UNSPACED.search(text)) for text in texts) < len(texts):
        return False
    words = [words_of(text[:500]) for text in texts]
    counts = Counter(word for of_text in words for word in of_text)
    common = {word for word, count in counts.items() if 3 <= count < 0.9 * len(texts)}
    shared = {word for word in common if len(word) > 1 and _LETTER.search(word)}
    if 3 * sum(not shared.isdisjoint(of_text) for of_text in words) < len(texts):
        return False
    n_values = scan.count(lambda cells: cells.distinct.present())
    enough = min(n_values // _MAX_ROWS_PER_TEXT, MAX_CATEGORIES)
    return len(values) >= enough or len(scan.distinct(enough)) >= enough
