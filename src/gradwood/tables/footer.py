"""Telling the totals and footnotes below a table from its rows."""

import math
import re
from collections.abc import Sequence

from gradwood.tables.header import Row
from gradwood.tables.wording import counted, quoted

MOST_FOOTER_ROWS = 20

_TOTAL = re.compile(
    r"(?:(?:grand )?totals?|sum|summe|gesamt|totaal|totale|合计|合計|average|mean|median)"
    r"(?: \(.*\))?:?",
    re.IGNORECASE,
)
_PLAIN = re.compile(r"-?\d+(?:\.\d+)?")
# "* estimate", "(344 rows)", "Source: ...", a sentence, Markdown's fence, or a DOS file's end.
_FOOTNOTE = re.compile(r"[*#©(`\x1a]|\w[\w ]*: |(?:\S+ ){4}")
_FEWEST_ROWS_TOTALLED = 10  # in fewer, a category called Total may well occur just once


def is_footer(row: Row, sample: Sequence[Row]) -> bool:
    """Tell whether a row with no data below it is unlike the table's first rows, the `sample`."""
    filled = _filled(row)
    if not filled:
        return False
    at, cell = filled[0]
    if _TOTAL.fullmatch(cell):
        alike = sum(other[at].strip() == cell for other in sample)
        return alike <= 1 and len(sample) > _FEWEST_ROWS_TOTALLED
    if _adds_up(row, sample):
        return True
    if len(filled) > 1 or at > 0 or len(row) < 3 or not _FOOTNOTE.match(cell):
        return False
    data = [other[0].strip() for other in sample if len(_filled(other)) > 1]
    return bool(data) and not any(map(_FOOTNOTE.match, data))


def footer_note(first: Row, count: int, name: str) -> str:
    return (
        f"Skipped {counted(count, 'row')} of totals or footnotes at the end of {name}, from "
        f"{quoted(_filled(first)[0][1])} on."
    )


def _adds_up(row: Row, sample: Sequence[Row]) -> bool:
    """Tell whether a row has at most a caption, and the sums of the sample's other rows."""

    def is_sum(at: int, value: float) -> bool:
        cells = (other[at].strip() for other in sample)
        terms = [float(cell) for cell in cells if _PLAIN.fullmatch(cell)]
        alone = len(terms) > _FEWEST_ROWS_TOTALLED and terms.count(value) == 1
        return alone and value != 0 and math.isclose(sum(terms), 2 * value, rel_tol=1e-5)

    filled = _filled(row)
    sums = [(at, float(cell)) for at, cell in filled if _PLAIN.fullmatch(cell)]
    captioned = len(filled) <= len(sums) + 1 and 0 < len(sums) < len(row)
    return captioned and all(is_sum(at, value) for at, value in sums)


def _filled(row: Row) -> list[tuple[int, str]]:
    return [(at, cell.strip()) for at, cell in enumerate(row) if cell.strip()]
