"""Arrays of numbers as JSON text."""

from itertools import accumulate, pairwise

from gradwood.runtime.arrays import Array

_NOT_FINITE = {b"nan": b"NaN", b"inf": b"Infinity", b"-inf": b"-Infinity"}


def format_each(values: Array) -> list[bytes]:
    """A float has the fewest digits that give the same float32, and a point or an exponent."""
    if values.dtype.kind != "f":
        return [b"%d" % value for value in values.tolist()]
    texts = values.astype("S24").tolist()
    return list(map(_NOT_FINITE.get, texts, texts))


def format_arrays(values: Array, sizes: list[int]) -> list[bytes]:
    """Return the text inside the brackets of consecutive arrays of the given sizes."""
    bounds = list(accumulate(sizes, initial=0))
    texts = format_each(values)
    return [b",".join(texts[start:stop]) for start, stop in pairwise(bounds)]
