"""Telling the totals and footnotes below a table from its rows."""

import re
from collections.abc import Sequence

from gradwood.tables.header import Row
from gradwood.tables.names import counted, quoted

MOST_FOOTER_ROWS = 20

_TOTAL = re.compile(r"(?:(?:grand )?totals?|sum|summe|gesamt|totaal|totale|合计|合計):?", re.I)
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
    if len(filled) > 1 or at > 0 or len(row) < 3 or not _FOOTNOTE.match(cell):
        return False
    data = [other[0].strip() for other in sample if len(_filled(other)) > 1]
    return bool(data) and not any(map(_FOOTNOTE.match, data))


def footer_note(first: Row, count: int, name: str) -> str:
    return (
        f"Skipped {counted(count, 'row')} of totals or footnotes at the end of {name}, from "
        f"{quoted(_filled(first)[0][1])} on."
    )


def _filled(row: Row) -> list[tuple[int, str]]:
    return [(at, cell.strip()) for at, cell in enumerate(row) if cell.strip()]
