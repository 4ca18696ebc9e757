"""Moments as a local clock shows them, in seconds since that clock's 1970."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables import dates
from gradwood.tables.cells import Cells, floats
from gradwood.tables.scan import Scan

LOCAL = "local"  # the times had offsets from UTC, which do not tell their zone


def find_zone(scan: Scan) -> str:
    """Return the name of a column's zone, LOCAL, or "" if there is none."""
    if scan.like.form == "time":
        return _name_of(_stored_zone(scan.like))
    in_utc = scan.any(lambda cells: dates.offsets_of(cells) == 0)
    elsewhere = scan.any(lambda cells: np.abs(dates.offsets_of(cells)) > 0)
    return "" if in_utc == elsewhere else "UTC" if in_utc else LOCAL


def stored_clock(cells: Cells, zone: str) -> Array:
    """Return typed times on the clock of the zone if it has a name, or else on their own."""
    seconds, own = cells.stored_numbers(), _stored_zone(cells)
    return _in_zone(seconds, own if zone in ("", LOCAL) else zone) if own else seconds


def written_clock(cells: Cells, seconds: Array, zone: str) -> Array:
    """The same for text, given the instant of each distinct cell."""
    offsets = dates.offsets_of(cells)
    if not (has_offset := ~np.isnan(offsets)).any():
        return seconds
    local = seconds + offsets if zone in ("", LOCAL) else _in_zone(seconds, zone)
    return np.where(has_offset, local, seconds)


def are_in_utc(cells: Cells) -> bool:
    if cells.form == "time":
        return _name_of(_stored_zone(cells)) == "UTC"
    offsets = dates.offsets_of(cells)
    return bool((offsets == 0).any() and not (np.abs(offsets) > 0).any())


def _stored_zone(cells: Cells) -> str:
    return getattr(cells.stored_type, "tz", None) or ""


def _name_of(zone: str) -> str:
    if re.fullmatch(r"[+-]00:?00|(?:Etc/)?UTC", zone):
        return "UTC"
    return LOCAL if zone.startswith(("+", "-")) else zone


def _in_zone(seconds: Array, zone: str) -> Array:
    if _name_of(zone) == "UTC":  # which needs no database of zones
        return seconds
    whole = np.nan_to_num(np.floor(seconds))
    try:
        local = pc.local_timestamp(pa.array(whole.astype(np.int64), pa.timestamp("s", zone)))
    except pa.ArrowException as error:
        raise GradwoodError(
            f"The time zone {zone!r} is not known on this machine. Install the system's time zone "
            "database (tzdata), or give local times with no zone."
        ) from error
    return seconds + (floats(local.cast(pa.int64())) - whole)
