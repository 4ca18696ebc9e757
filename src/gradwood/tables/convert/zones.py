"""Timestamps as a local clock shows them, in seconds since that clock's 1970."""

import re

import numpy as np
import pyarrow as pa

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.values import compute as pc
from gradwood.tables.values import dates
from gradwood.tables.values.arrow import RawColumn, floats

LOCAL = "local"  # the times had the offsets of several zones
_HOUR = 3600


def find_zone(scan: ColumnScan) -> str:
    """Return the name of a column's zone, its offset such as -07:00, LOCAL, or "" for none."""
    if scan.form == "time":
        return _stored_zone(scan.cells)
    offsets = np.unique(np.concatenate(scan.over(dates.offsets_of)(np.unique)))
    offsets = offsets[~np.isnan(offsets)]
    if not len(offsets) or 0 in offsets:
        return "UTC" if len(offsets) == 1 else ""
    if np.ptp(offsets) > _HOUR:
        return LOCAL
    hours, minutes = divmod(int(abs(offsets[0])) // 60, 60)  # the lower is standard time
    return f"{'-' if offsets[0] < 0 else '+'}{hours:02}:{minutes:02}"


def is_local(zone: str) -> bool:
    """Tell whether a zone is known only by offsets, and so not when its clocks change."""
    return zone == LOCAL or zone.startswith(("+", "-"))


def stored_clock(cells: RawColumn, zone: str) -> Array:
    """Return typed times as local times in the zone if it has a name, or else in their own."""
    seconds, stored = cells.stored_numbers(), _stored_zone(cells)
    if not stored:
        return seconds
    keeps_clock = zone in ("", LOCAL) or (is_local(zone) and stored != "UTC")
    return _in_zone(seconds, stored if keeps_clock else zone)


def written_clock(cells: RawColumn, seconds: Array, zone: str) -> Array:
    """The same for text, given the instant of each distinct cell."""
    offsets = dates.offsets_of(cells)
    if not (has_offset := ~np.isnan(offsets)).any():
        return seconds
    local = seconds + offsets if zone in ("", LOCAL) else _in_zone(seconds, zone)
    if is_local(zone):
        local = np.where(offsets == 0, local, seconds + offsets)
    return np.where(has_offset, local, seconds)


def are_in_utc(cells: RawColumn) -> bool:
    if cells.form == "time":
        return _stored_zone(cells) == "UTC"
    offsets = dates.offsets_of(cells)
    return bool((offsets == 0).any() and not (np.abs(offsets) > 0).any())


def _stored_zone(cells: RawColumn) -> str:
    zone = getattr(cells.stored_type, "tz", None) or ""
    return "UTC" if re.fullmatch(r"[+-]00:?00|(?:Etc/)?UTC", zone) else zone


def _in_zone(seconds: Array, zone: str) -> Array:
    if zone == "UTC":  # which needs no database of zones
        return seconds
    if offset := re.fullmatch(r"([+-])(\d\d):?(\d\d)", zone):
        return seconds + int(f"{offset[1]}1") * (_HOUR * int(offset[2]) + 60 * int(offset[3]))
    floored = np.nan_to_num(np.floor(seconds))
    try:
        local = pc.local_timestamp(pa.array(floored.astype(np.int64), pa.timestamp("s", zone)))
    except pa.ArrowException as error:
        raise GradwoodError(
            f"The time zone {zone!r} is not known on this machine. Install the system's time zone "
            "database (tzdata), or give local times with no zone."
        ) from error
    return seconds + (floats(local.cast(pa.int64())) - floored)
