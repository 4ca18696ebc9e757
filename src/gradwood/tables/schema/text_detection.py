"""Telling text, whose values share words, from categories and from identifiers."""

import re
from collections import Counter

from gradwood.tables.schema.categories import MAX_CATEGORIES, declared_order
from gradwood.tables.schema.id_detection import is_named_for_codes
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.text.sample import sample_texts
from gradwood.tables.text.terms import UNSPACED, words_of
from gradwood.tables.values.arrow import is_text

_MIN_DISTINCT, _PROBE = 20, 2000
_MAX_ROWS_PER_TEXT = 100  # with more, each text can be learnt as a category
_BREAK = re.compile(r"[\s|,;/_]")  # not the marks of an address or a code, as in a-1 or a@b.c
_SPACE = re.compile(r"\s")
_LETTER = re.compile(r"[^\W\d]")


def holds_text(scan: ColumnScan) -> bool:
    """Tell whether there are many values, and many have a word that only some others have."""
    if not is_text(scan.stored_type) or len(scan.distinct(_MIN_DISTINCT)) < _MIN_DISTINCT:
        return False
    n_values = scan.count(lambda cells: cells.distinct.present())
    enough = min(n_values // _MAX_ROWS_PER_TEXT, MAX_CATEGORIES)
    if (enough and len(scan.distinct(enough)) < enough) or declared_order(scan) is not None:
        return False
    texts = [text[:500] for text in sample_texts(scan, _PROBE).texts.to_pylist()]
    words, gap = list(map(words_of, texts)), _SPACE if is_named_for_codes(scan.name) else _BREAK
    has_gaps = (bool(gap.search(text) or UNSPACED.search(text)) for text in texts)
    n_phrases = sum(has and len(each) > 1 for has, each in zip(has_gaps, words, strict=True))
    counts = Counter(word for of_text in words for word in of_text)
    common = {word for word, count in counts.items() if 3 <= count < 0.9 * len(texts)}
    shared = {word for word in common if len(word) > 1 and _LETTER.search(word)}
    n_sharing = sum(not shared.isdisjoint(of_text) for of_text in words)
    return 4 * n_phrases >= len(texts) and 3 * n_sharing >= len(texts) > 0
