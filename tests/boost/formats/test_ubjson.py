import numpy as np
import pytest

from gradwood.boost.formats.xgboost import ubjson
from gradwood.runtime.errors import GradwoodError


def length(size):
    return b"L" + size.to_bytes(8, "big", signed=True)


def test_writes_the_bytes_that_the_format_lays_down():
    value = {"b": [1, 300, 0.5, "é", None, True], "a": np.array([1, -2], np.int32)}
    assert ubjson.dumps(value) == (
        (b"{" + length(1) + b"a[$l#" + length(2) + b"\0\0\0\1\xff\xff\xff\xfe")
        + (length(1) + b"b[#" + length(6) + b"i\1I\1\x2cd\x3f\0\0\0S" + length(2) + b"\xc3\xa9ZT}")
    )


def test_round_trip():
    edges = [sign * 2**bits + step for bits in (7, 15, 31) for sign in (1, -1) for step in (-1, 0)]
    value = {"": {}, "numbers": [*edges, -(2**63), -np.inf], "nested": [[], [False, {"a": "\0"}]]}
    assert ubjson.loads(ubjson.dumps(value)) == value
    for dtype in "i1", "u1", "i2", "i4", "i8", "f4", "f8":
        array = np.arange(-3, 3).astype(dtype)
        np.testing.assert_array_equal(ubjson.loads(ubjson.dumps(array)), array)


def test_reads_what_other_writers_may_use():
    assert ubjson.loads(b"{U\1k[CxU\xffD\x3f\xf0\0\0\0\0\0\0Si\1s]}") == {"k": ["x", 255, 1.0, "s"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[$d#" + length(2**60), "declares a length"),
        (b"[#" + length(2**40) + b"Z", "declares a length"),
        (b"S" + length(-1), "declares a length"),
        (b"[$Z#" + length(2**40), "array of numbers"),
        (b"[" * 100_000, "nested"),
        (b"S" + length(1) + b"\xff", "UTF-8"),
        (b"l\0\0", "ends in the middle"),
        (b"ZZ", "after its end"),
        (b"?", "does not start a value"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refuses(content, message):
    with pytest.raises(GradwoodError, match=message):
        ubjson.loads(content)


def test_random_bytes_decode_or_are_refused():
    rng = np.random.default_rng(0)
    alphabet = np.frombuffer(b"{}[[]$#SCZTFiiUUIlLdD\0\0\1\1\2\xff", np.uint8)
    decoded = 0
    for _ in range(10_000):
        try:
            ubjson.loads(rng.choice(alphabet, rng.integers(1, 12)).tobytes())
            decoded += 1
        except GradwoodError:
            pass
    assert 0 < decoded < 10_000
