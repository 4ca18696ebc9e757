"""Names of categories that XGBoost 3.1 to 3.3 have cut short.

Given a pandas frame, those releases count each name's length in characters, and keep only as many
bytes as there are characters in all. So if any name is not ASCII, the last ones lose their ends.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

LOST = "\N{REPLACEMENT CHARACTER}"


def split_by_characters(joined: bytes, bounds: Sequence[int]) -> list[str]:
    """Return the names, with LOST for each lost character. One wholly lost ends in its code."""
    text = joined.decode(errors="ignore")
    padded = text.ljust(bounds[-1], LOST)
    return [
        padded[start:stop] + str(code) * (len(text) <= start < stop)
        for code, (start, stop) in enumerate(pairwise(bounds))
    ]


def are_cut(names: Sequence[Any]) -> bool:
    return any(isinstance(name, str) and LOST in name for name in names[-2:])  # one may be empty


def completed(known: Sequence[Any], given: Sequence[Any]) -> Sequence[Any]:
    """Return a model's names, with the cut ones completed from a table's where that is clear."""
    if not (are_cut(known) and all(isinstance(name, str) for name in given)):
        return known
    outlines = [name.rstrip("0123456789") if name[:1] == LOST else name for name in known]
    kept = [outline.rstrip(LOST) for outline in outlines]

    def fits(name: str, code: int) -> bool:
        return len(name) == len(outlines[code]) and name.startswith(kept[code])

    if len(given) == len(known) and all(map(fits, given, range(len(known)))):
        return tuple(given)
    names, others = list(known), set(given).difference(known)
    for code, start in enumerate(kept):
        if start and start != outlines[code]:
            matches = [name for name in others if fits(name, code)]
            names[code] = matches[0] if len(matches) == 1 else names[code]
    readings = [tuple(names)]
    # From Arrow, or in a file that they saved again, the lengths were in bytes after all.
    joined, bounds = "".join(kept).encode(), list(accumulate(map(len, outlines), initial=0))
    with suppress(UnicodeDecodeError):
        if len(joined) == bounds[-1]:
            readings.append(tuple(joined[start:stop].decode() for start, stop in pairwise(bounds)))
    return max(readings, key=lambda reading: len(set(given).intersection(reading)))
