"""Cuts texts into terms: words, pairs of words, and runs of three and four characters in a word.

A term is known only by a 32-bit hash, which is odd for a run of characters.
"""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from gradwood.runtime.arrays import Array, U, read_only
from gradwood.runtime.kernels.intrinsics import random_bits
from gradwood.runtime.kernels.jit import inline, kernel
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import Arrow, combined, is_ascii, normalized

MAX_CHARACTERS = 20_000  # of one cell that are read
_BLOCK_BYTES = 2**19
_GAP, _LETTER, _WORD = 0, 1, 2  # a character ends a word, is part of one, or is one
_ASCII = read_only(
    [_LETTER if chr(code).isalnum() else _WORD * (chr(code) in "!#$%&+?@") for code in range(128)],
    np.uint8,
)
_FIRST_IDEOGRAPH = 0x2E80  # from here on are Chinese, Japanese and Korean, and emoji
_EDGE, _BASE = U(32), U(0x100000001B3)

_GAPS = re.compile(r"[\x00-/:-@\[-`{-\x7f]+")
_IDEOGRAPHS = "\u2e80-\U0010ffff"
#: Thai, Lao, Tibetan, Burmese and Khmer have letters, but no spaces between their words.
_UNSPACED_LETTERS = "\u0e00-\u109f\u1780-\u17ff"
UNSPACED = re.compile(f"[{_IDEOGRAPHS}]+|[{_UNSPACED_LETTERS}]+")


def cleaned(text: Arrow) -> Arrow:
    """Return lower-case texts in one Unicode form, with no punctuation but ASCII's, and no null."""
    text = pc.utf8_slice_codeunits(combined(text).fill_null(""), 0, MAX_CHARACTERS)
    if not is_ascii(text):
        text = pc.replace_substring_regex(normalized(text), r"[^\x00-\x7f\pL\pM\pN\pS]", " ")
    return pc.utf8_lower(text).cast(pa.large_string())


def words_of(text: str) -> set[str]:
    """Return a cleaned text's words, for people to read; or short runs, if it marks none."""
    words = set(_GAPS.split(UNSPACED.sub(" ", text))) - {""}
    for run in UNSPACED.findall(text):
        size = 2 if ord(run[0]) >= _FIRST_IDEOGRAPH else 4
        words.update(run[start : start + size] for start in range(max(1, len(run) - size + 1)))
    return words


def term_blocks(text: Arrow) -> Iterator[tuple[slice, Array, Array]]:
    """Yield some of the cleaned texts, their terms' hashes, and where each text's terms end."""
    _, offsets, content = text.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)
    content, start = read_only(np.frombuffer(content or b"", np.uint8), np.uint8), 0
    while start < len(text):
        stop = int(np.searchsorted(offsets[:-1], offsets[start] + _BLOCK_BYTES))
        hashes = np.empty(4 * (offsets[stop] - offsets[start]) + 1, np.uint32)
        ends = np.empty(stop - start, np.int64)
        _hash_terms(content, read_only(offsets[start : stop + 1], np.int64), _ASCII, hashes, ends)
        yield slice(start, stop), hashes, ends
        start = stop


@inline
def _hash(kind: int, value: int) -> int:
    """`kind` is 1 for a word, 2 for a pair, and 3 or 4 for so many characters."""
    return (random_bits(U(kind), value) >> U(33) << U(1)) + U(kind > 2)


@kernel
def _hash_terms(content: Array, offsets: Array, ascii: Array, out: Array, ends: Array) -> None:
    """A byte gives at most four terms. A word has a space at each edge, for its runs."""
    count = 0
    for row in range(len(ends)):
        at, stop = offsets[row], offsets[row + 1]
        word = earlier = one = two = three = U(0)  # the last three are the latest runs so long
        length = 0
        while at <= stop:
            code, size = U(content[at]) if at < stop else _EDGE, 1
            if code >= 0xC0:
                size = 2 if code < 0xE0 else 3 if code < 0xF0 else 4
                code &= U(0xFF >> (size + 1))
                for i in range(1, size):
                    code = code << U(6) | U(content[at + i] & 0x3F)
            at += size
            role = ascii[code] if code < 128 else _LETTER if code < _FIRST_IDEOGRAPH else _WORD
            if role == _LETTER and not length:
                one = _EDGE
            if role == _LETTER or length:
                following = code if role == _LETTER else _EDGE
                if length > 0:
                    out[count], count = _hash(3, two * _BASE + following), count + 1
                if length > 1:
                    out[count], count = _hash(4, three * _BASE + following), count + 1
                one, two, three = following, one * _BASE + following, two * _BASE + following
            if role == _LETTER:
                word, length = word * _BASE + code, length + 1
                continue
            for finished in (word, code * U(role == _WORD)):
                if finished:
                    out[count], count = _hash(1, finished), count + 1
                    if earlier:
                        out[count], count = _hash(2, earlier + finished), count + 1
                    earlier = random_bits(U(0), finished)
            word, length = U(0), 0
        ends[row] = count
