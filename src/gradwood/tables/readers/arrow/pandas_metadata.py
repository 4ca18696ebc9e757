"""The metadata that pandas stores in a Parquet or Feather file."""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gradwood.tables.readers.base import TrainedColumn
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import Arrow, standard, texts

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_PERIOD = re.compile(rf"period\[([YAQ](?:-\w{{3}})?|W(?:-(?:{'|'.join(_WEEKDAYS)}))?|[MDhs]|min)\]")


class PandasMetadata(NamedTuple):
    columns: list[str]  # with a named index, and without an unnamed one
    index_names: list[str]
    ranges: dict[str, range]  # a named index that is described rather than stored
    ordered: dict[str, bool]  # for each column of categories
    periods: dict[str, str]  # their frequencies

    @classmethod
    def of(cls, schema: Any, n_rows: int | None) -> "PandasMetadata":
        """Ignore a RangeIndex not of length `n_rows`: a frame's parts each store the full one."""
        named = [name for name in schema.names if not _UNNAMED_INDEX.match(name)]
        metadata = cls(named, [], {}, {}, {})
        stored = schema.pandas_metadata or {}
        for index in stored.get("index_columns", []):
            if index in named:
                metadata.index_names.append(index)
            elif isinstance(index, dict) and index.get("name") not in (None, *schema.names):
                values = range(index["start"], index["stop"], index["step"] or 1)
                if n_rows in (None, len(values)):
                    metadata.ranges[str(index["name"])] = values
        metadata.columns.extend(metadata.ranges)
        metadata.index_names.extend(metadata.ranges)
        for column in stored.get("columns", []):
            field = column.get("field_name")
            if column.get("pandas_type") == "categorical":
                metadata.ordered[field] = bool((column.get("metadata") or {}).get("ordered"))
            elif period := _PERIOD.fullmatch(str(column.get("numpy_type"))):
                metadata.periods[field] = period[1]
        return metadata


def period_texts(values: Arrow, frequency: str, trained: TrainedColumn | None) -> Arrow:
    """Return periods, which are stored as counts from 1970, as pandas writes them."""
    counts, unit = standard(values.cast(pa.int64())), frequency[0]
    if trained and trained.is_numeric and (unit not in "YA" or (trained.high or 0) < 1000):
        return counts  # as the model learnt them
    encoded = pc.dictionary_encode(counts)
    steps = encoded.dictionary.to_numpy()
    if unit == "Q":
        text = [f"{1970 + step // 4}Q{step % 4 + 1}" for step in steps]
    elif unit == "W":  # week 1 is the one that ends on or after Sunday, 4 January 1970
        ends = (7 * steps - 4 + _WEEKDAYS.index(frequency[2:] or "SUN")).astype("M8[D]")
        text = [f"{end - np.timedelta64(6, 'D')}/{end}" for end in ends]
    elif unit in "hms":
        text = steps.astype(f"M8[{unit}]").astype("M8[s]").astype(str).tolist()
    else:
        text = steps.astype(f"M8[{unit.replace('A', 'Y')}]").astype(str).tolist()
    column = texts(text).take(encoded.indices)
    return column.cast(pa.int64()) if unit in "YA" else column
