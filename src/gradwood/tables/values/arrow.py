"""A column's raw values with cached views of them, and helpers for Arrow arrays.

Text is interpreted once for each distinct value, by Arrow's kernels, and never once for each cell.
"""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from gradwood.runtime.arrays import Array
from gradwood.tables.values import compute as pc

T = TypeVar("T")

Arrow = Any  # an Arrow array, chunked or not

#: Missing in any column. "None" and "unknown" are not here: they are often real categories.
MISSING = (
    *("", "?", "NA", "na", "N/A", "n/a", "N/a", "n.a.", "N.A.", "#N/A", "<NA>", "\\N"),
    *("null", "NULL", "Null", "(null)", "NaN", "nan", "NAN", "NaT"),
)

_PROBE = 200  # a failing cast is slow, so it is tried on this many cells first
_INVISIBLE = "[\u200b\u200e\u200f\u2060\ufeff]"
# Such as Oslo, "Tier 1", NO or e-mail; not x7Q or aB, in which case may be all that differs.
_WORD = r"^(?:\pL{3,}(?:\D*| .*)|(?:\p{Lu}\pL?|\p{Ll}{1,2})(?:[-. ]\D*)?)$"
# Unicode's classes take milliseconds to compile, at every call.
_ASCII_WORD = (
    _WORD.replace(r"\pL", "[A-Za-z]").replace(r"\p{Lu}", "[A-Z]").replace(r"\p{Ll}", "[a-z]")
)
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


class Distinct(NamedTuple):
    """A column as its distinct cells. Trimming may leave equal texts: they are not merged.

    text            trimmed, and null for each spelling of missing
    rows            (n_rows,) the position in `text` of each row's cell
    null_spellings  how each null of `text` was spelled; null if it was blank, or null already
    """

    text: Arrow
    rows: Array
    null_spellings: Arrow

    def with_null_spellings(self, values: Arrow) -> Arrow:
        """Return `text` or its keys, with spellings such as NA put back."""
        if self.null_spellings.null_count == len(self.null_spellings):
            return values
        return pc.replace_with_mask(values, pc.is_null(self.text), self.null_spellings)

    def counts(self) -> Array:
        return np.bincount(self.rows, minlength=len(self.text))

    def present(self) -> Array:
        return flags(pc.is_valid(self.text))


class RawColumn:
    """A column. `form` is how it was stored: "number", "time", "text", "category" or "nested"."""

    def __init__(self, values: Arrow) -> None:
        self.values = values
        self.form = _form(values.type)
        coded = pa.types.is_dictionary(values.type)
        self.stored_type = values.type.value_type if coded else values.type
        self._views: dict[Any, Any] = {}

    def view(self, make: Callable[..., T], *arguments: Any) -> T:
        """Return make(cells, *arguments), cached."""
        if (key := (make, *arguments)) not in self._views:
            self._views[key] = self._make(make, *arguments)
        made: T = self._views[key]
        return made

    def _make(self, view: Callable[..., Any], *arguments: Any) -> Any:
        return view(self, *arguments)

    @property
    def holds_numbers(self) -> bool:
        """Whether the cells are stored as numbers or booleans, and so need no parsing."""
        return self.form == "number" or bool(pa.types.is_boolean(self.stored_type))

    @property
    def distinct(self) -> Distinct:
        return self.view(_distinct)

    @property
    def text(self) -> Arrow:
        """The distinct cells as text."""
        return self.distinct.text

    @property
    def keys(self) -> Arrow:
        """The distinct cells as categories."""
        return self.view(_keys)

    @property
    def integers(self) -> Arrow | None:
        """Text as integers, if every cell is missing or an integer with no leading zero."""
        return self.view(_integers) if self.form == "text" else None

    def stored_numbers(self) -> Array:
        """Return numbers as they are, and times and durations in seconds: float64 with NaN."""
        values = self.values
        if pa.types.is_dictionary(values.type):
            values = values.cast(self.stored_type)
        if pa.types.is_date(values.type):
            values = values.cast(pa.timestamp("ms"))
        elif pa.types.is_time(values.type):
            values = values.cast(pa.time64("ns"))
        if pa.types.is_temporal(values.type):
            return floats(values.cast(pa.int64())) / TICKS_PER_SECOND[values.type.unit]
        return floats(values)


def _distinct(cells: RawColumn) -> Distinct:
    values = cells.values
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if pa.types.is_float16(values.type):
        values = values.cast(pa.float32())
    if pa.types.is_string(values.type):
        values = values.cast(pa.large_string())  # one array of it may pass 2 GB
    encoded = pc.dictionary_encode(combined(values), null_encoding="encode")
    text = as_text(encoded.dictionary)
    if not is_ascii(text):
        text = pc.replace_substring_regex(text, _INVISIBLE, "")
    text = pc.utf8_trim_whitespace(text)
    present = with_nulls(text)
    nulls = text.filter(pc.is_null(present))
    is_spelled = pc.and_(pc.not_equal(nulls, ""), is_text(values.type))
    return Distinct(present, encoded.indices.to_numpy(), pc.if_else(is_spelled, nulls, None))


def _keys(cells: RawColumn) -> Arrow:
    return category_keys(cells.text)


def _integers(cells: RawColumn) -> Arrow | None:
    text, head = cells.values, cells.values[:_PROBE]
    if _as_integers(with_nulls(head)) is None:
        return None
    numbers = None if _as_integers(head) is None else _as_integers(text)
    if numbers is None:
        numbers = _as_integers(text := with_nulls(text))
    padded = pc.and_(pc.starts_with(text, "0"), pc.greater(pc.binary_length(text), 1))
    return None if pc.any(padded).as_py() else numbers


def common_type(types: set[Any]) -> Any:
    """Return one type for a column whose batches differ in type, as those of several files may."""
    if len(types) == 1:
        return next(iter(types))
    if all(map(pa.types.is_temporal, types)):
        with suppress(pa.ArrowException):  # the finest of their units
            schemas = [pa.schema([("", kind)]) for kind in types]
            return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    if all(_form(kind) == "number" for kind in types):
        return pa.int64() if all(map(pa.types.is_signed_integer, types)) else pa.float64()
    declared = [kind for kind in types if pa.types.is_dictionary(kind)]
    if declared and all(is_text(getattr(kind, "value_type", kind)) for kind in types):
        ordered = all(getattr(kind, "ordered", False) for kind in types)
        return pa.dictionary(pa.int32(), pa.large_string(), ordered)
    return pa.large_string()


def concatenate(pieces: Iterable[Arrow], kind: Any) -> Arrow:
    chunks: list[Arrow] = []
    for piece in pieces:
        if piece.null_count == len(piece):
            piece = pa.nulls(len(piece), kind)
        elif pa.types.is_duration(piece.type) and not pa.types.is_duration(kind):
            seconds = pa.array(RawColumn(piece).stored_numbers(), from_pandas=True)
            piece = as_text(seconds) if is_text(kind) else seconds
        elif pa.types.is_dictionary(kind) and is_text(piece.type):  # which declared no NA
            piece = with_nulls(piece).dictionary_encode().cast(kind)
        elif piece.type != kind:
            piece = as_text(piece) if kind == pa.large_string() else piece.cast(kind, safe=False)
        chunks.extend(piece.chunks if isinstance(piece, pa.ChunkedArray) else [piece])
    return pa.chunked_array(chunks, kind)


def flags(values: Arrow) -> Array:
    """Return Arrow's booleans as NumPy's, with null as false."""
    return pc.fill_null(values, False).to_numpy(zero_copy_only=False)


def floats(values: Arrow) -> Array:
    """Return Arrow's numbers as float64, with null as NaN. The result may be read-only."""
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def matches(text: Arrow, pattern: str) -> Array:
    return flags(pc.match_substring_regex(text, pattern))


def texts(values: Sequence[str | None]) -> Arrow:
    return pa.array(values, pa.large_string())


def as_text(values: Arrow) -> Arrow:
    """Return any flat values as the text that a CSV file would hold for them."""
    if pa.types.is_float16(values.type):
        values = values.cast(pa.float32())
    text = values.cast(pa.large_string())
    if pa.types.is_floating(values.type):  # 1e+15 is how Arrow writes a large integer
        exact = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**53))
        integers = pc.if_else(exact, values, None).cast(pa.int64())
        return pc.coalesce(integers.cast(pa.large_string()), text)
    if pa.types.is_timestamp(values.type):
        return pc.replace_substring_regex(text, r"( 00:00:00)?(\.0+)?$", "", max_replacements=1)
    return text


def category_keys(text: Arrow) -> Arrow:
    """Return the canonical spelling of each category, whichever program wrote it.

    A column of codes with a missing value comes from pandas as 12.0, and a boolean as True or TRUE.
    """
    text = pc.replace_substring_regex(normalized(text), r"\s{2,}", " ")
    text = pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1")
    lower = pc.ascii_lower(text)
    return pc.if_else(pc.is_in(lower, texts(["true", "false"])), lower, text)


def normalized(text: Arrow) -> Arrow:
    """Return text in Unicode's form NFKC. Before 26, Arrow's kernel leaves accents uncomposed."""
    if is_ascii(text):
        return text
    text = combined(text)
    wide = pc.invert(pc.string_is_ascii(text).fill_null(True))
    cells = [unicodedata.normalize("NFKC", cell) for cell in text.filter(wide).to_pylist()]
    return pc.replace_with_mask(text, wide, pa.array(cells, text.type))


def loose_keys(keys: Arrow) -> Arrow:
    """Return words without their letter case or a closing full stop. Codes keep both."""
    is_word = pc.match_substring_regex(keys, _ASCII_WORD if is_ascii(keys) else _WORD)
    return pc.if_else(is_word, caseless(keys), keys)


def caseless(keys: Arrow) -> Arrow:
    """Return a cheaper key than `loose_keys`, which merges at least the same values."""
    return pc.utf8_rtrim(pc.utf8_lower(keys), ".")


def repeated(values: Arrow) -> Array:
    """Return which values occur more than once."""
    positions = pc.dictionary_encode(values, null_encoding="encode").indices.to_numpy()
    return np.bincount(positions)[positions] > 1


def is_ascii(text: Arrow) -> bool:
    return pc.all(pc.string_is_ascii(text)).as_py() is not False


def positions_in(values: Arrow, known: Arrow) -> Array:
    """Return each value's position among the known ones, as float64: NaN if it is not there."""
    return floats(pc.index_in(values, known, skip_nulls=True))


def standard(values: Arrow) -> Arrow:
    """Cast a column to one of the types that all of Arrow's kernels accept."""
    kind = values.type
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == "arrow.uuid":
            return texts([cell and str(cell) for cell in values.to_pylist()])
        return standard(values.cast(kind.storage_type))
    if pa.types.is_dictionary(kind):
        if isinstance(values, pa.ChunkedArray):
            parts = [standard(chunk) for chunk in values.chunks]
            return pa.chunked_array(parts) if parts else texts([])
        return pa.DictionaryArray.from_arrays(
            values.indices.cast(pa.int32()), standard(values.dictionary), ordered=kind.ordered
        )
    if pa.types.is_string_view(kind) or pa.types.is_null(kind):
        return values.cast(pa.large_string())
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind):
        try:
            return values.cast(pa.large_binary()).cast(pa.large_string())
        except pa.ArrowInvalid:
            return values
    return values


def is_text(kind: Any) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _form(kind: Any) -> str:
    types = pa.types
    if is_text(kind):
        return "text"
    if types.is_dictionary(kind):
        return "nested" if _form(kind.value_type) == "nested" else "category"
    if types.is_boolean(kind):
        return "category"
    if types.is_timestamp(kind) or types.is_date(kind) or types.is_time(kind):
        return "time"
    numeric = (types.is_integer, types.is_floating, types.is_decimal, types.is_duration)
    return "number" if any(test(kind) for test in numeric) else "nested"


def _as_integers(text: Arrow) -> Arrow | None:
    try:
        return text.cast(pa.int64())
    except pa.ArrowInvalid:
        return None


def combined(values: Arrow) -> Arrow:
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def with_nulls(text: Arrow, spellings: Iterable[str] = MISSING) -> Arrow:
    """Replace these spellings of a missing value with null."""
    missing = pc.is_in(text, pa.array(spellings, text.type))
    return pc.if_else(missing, None, text) if pc.any(missing).as_py() else text
