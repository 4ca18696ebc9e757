"""Fitting numbers into float32, so that they stay apart and are the same from every source."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradwood.runtime.arrays import Array
from gradwood.tables.store import distinct_count
from gradwood.tables.store.ranges import Extent, OverValues
from gradwood.tables.values.arrow import Cells, floats

_SAMPLE = 4096  # different values
_FEWEST = 4  # different values, of which the outermost can be set aside


def as_written(cells: Cells) -> Array:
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


def find_offset(extent: Extent, over_values: OverValues) -> float:
    """Return what to subtract so that float32 can tell the values apart; usually nothing."""
    offset = offset_for_range(extent.low, extent.high, extent.whole)
    if offset and not _were_float32(extent.head):
        return offset
    if not offset and not _may_be_crowded(extent):
        return 0.0
    sample = np.sort(_sample(np.concatenate(over_values(_sample))))
    if _were_float32(sample):  # an offset would only set their spellings apart
        return 0.0
    if offset or len(sample) < _FEWEST:
        return offset
    # A few values far from the rest, such as 0 for no time, must not widen the range.
    outer = max(1, len(sample) // 20)
    offset = offset_for_range(float(sample[outer]), float(sample[-1 - outer]), extent.whole)
    before, after = (len(np.unique(_rounded(sample - it))) for it in (0.0, offset))
    return offset if after > before else 0.0


def offset_for_range(low: float, high: float, whole: bool) -> float:
    size, spread = max(abs(low), abs(high)), high - low
    if whole:
        return low if size > 2**24 and size > 4 * spread else 0.0
    return low if size > 2**11 * spread > 0 else 0.0  # under some 4,000 steps across the range


def _may_be_crowded(extent: Extent) -> bool:
    """Tell from the first rows alone whether most values may lie too close together."""
    if extent.whole and max(-extent.low, extent.high) <= 2**24:
        return False
    head = np.unique(extent.head)
    if len(head) < _FEWEST:
        return True
    return bool(offset_for_range(head[len(head) // 4], head[-1 - len(head) // 4], extent.whole))


def _sample(values: Array) -> Array:
    """Return the different values with the smallest hashes, whatever the order of the rows."""
    values = pc.unique(pa.array(Extent.within(values) + 0.0)).to_numpy()
    if len(values) <= _SAMPLE:
        return values
    return values[np.argpartition(distinct_count.of_numbers(values), _SAMPLE)[:_SAMPLE]]


def _were_float32(values: Array) -> bool:
    return bool(((values == _rounded(values)) | (values == _short(values))).all())


def _rounded(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def _short(values: Array) -> Array:
    return floats(pa.array(_rounded(values)).cast(pa.large_string()))
