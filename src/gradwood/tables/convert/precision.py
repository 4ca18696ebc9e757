"""Fitting numbers into float32, so that they stay apart and are the same from every source."""

import numpy as np
import pyarrow as pa

from gradwood.runtime.arrays import Array
from gradwood.tables.store import distinct_count
from gradwood.tables.store.ranges import MapPieces, NumberSummary, in_float32_range
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import RawColumn, floats

_SAMPLE_SIZE = 4096  # distinct values
_MIN_DISTINCT = 4  # distinct values, of which the outermost can be set aside


def as_written(cells: RawColumn) -> Array:
    """Return stored numbers as a CSV file has them: float32's 0.1 is 0.1, not 0.100000001."""
    kind = cells.stored_type
    if pa.types.is_float16(kind):
        values, rows = np.unique(cells.stored_numbers().astype(np.float16), return_inverse=True)
        return values.astype(str).astype(np.float64)[rows]
    if pa.types.is_float32(kind) or pa.types.is_decimal(kind):
        return floats(cells.values.cast(kind).cast(pa.large_string()))
    return cells.stored_numbers()


def narrowed(values: Array) -> Array:
    """Return fractions that were once float32 in its shortest digits, and others as they are."""
    return np.where(
        (values == _rounded(values)) & (values != np.floor(values)), _short(values), values
    )


def to_half(values: Array) -> Array:
    """Round numbers to float16, if it can hold them."""
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16)
    return np.where(np.isinf(halves), values, halves)


def find_offset(summary: NumberSummary, map_pieces: MapPieces) -> float:
    """Return what to subtract so that float32 can tell the values apart; usually nothing."""
    if not summary.n_values:
        return 0.0
    offset = offset_for_range(summary.low, summary.high, summary.integral)
    if offset and not _were_float32(summary.head):
        return offset
    if not offset and not _may_be_crowded(summary):
        return 0.0
    sample = np.sort(_sample(np.concatenate(map_pieces(_sample))))
    if _were_float32(sample):  # an offset would only set their spellings apart
        return 0.0
    if offset or len(sample) < _MIN_DISTINCT:
        return offset
    # A few values far from the rest, such as 0 for no time, must not widen the range.
    outer = max(1, len(sample) // 20)
    offset = offset_for_range(float(sample[outer]), float(sample[-1 - outer]), summary.integral)
    before, after = (len(np.unique(_rounded(sample - shift))) for shift in (0.0, offset))
    return offset if after > before else 0.0


def offset_for_range(low: float, high: float, integral: bool) -> float:
    size, spread = max(abs(low), abs(high)), high - low
    if integral:
        return low if size > 2**24 and size > 4 * spread else 0.0
    return low if size > 2**11 * spread > 0 else 0.0  # under some 4,000 steps across the range


def _may_be_crowded(summary: NumberSummary) -> bool:
    """Tell from the first rows alone whether most values may lie too close together."""
    if summary.integral and max(-summary.low, summary.high) <= 2**24:
        return False
    head = np.unique(summary.head)
    if len(head) < _MIN_DISTINCT:
        return True
    return bool(offset_for_range(head[len(head) // 4], head[-1 - len(head) // 4], summary.integral))


def _sample(values: Array) -> Array:
    """Return the distinct values with the smallest hashes, whatever the order of the rows."""
    values = pc.unique(pa.array(in_float32_range(values) + 0.0)).to_numpy()
    if len(values) <= _SAMPLE_SIZE:
        return values
    return values[np.argpartition(distinct_count.of_numbers(values), _SAMPLE_SIZE)[:_SAMPLE_SIZE]]


def _were_float32(values: Array) -> bool:
    return bool(((values == _rounded(values)) | (values == _short(values))).all())


def _rounded(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def _short(values: Array) -> Array:
    return floats(pa.array(_rounded(values)).cast(pa.large_string()))
