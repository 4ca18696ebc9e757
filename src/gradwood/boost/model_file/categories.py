"""The names of categories, in the file's `cats` object."""

import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from gradwood.boost.model import CategoryNames
from gradwood.boost.model_file.fields import Fields

_INTEGER_TYPES = dict(enumerate(map(np.dtype, ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]), 9))
_TYPE_NUMBERS = {dtype: number for number, dtype in _INTEGER_TYPES.items()}
# XGBoost sorts names by signed bytes; with the top bit flipped, Python sorts them alike.
_SIGNED_ORDER = bytes(byte ^ 0x80 for byte in range(256))


def write_categories(categories: Sequence[CategoryNames | None]) -> dict[str, Any]:
    entries: list[dict[str, Any]] = []
    orders: list[Any] = []
    if all(names is None for names in categories):
        categories = []
    for names in categories:
        if isinstance(names, np.ndarray) and len(names):
            # UBJSON has no unsigned type wider than a byte.
            stored = names if names.itemsize == 1 else names.view(f"i{names.itemsize}")
            entries.append({"type": _TYPE_NUMBERS[names.dtype], "values": stored})
            orders.append(np.argsort(names, kind="stable"))
            continue
        encoded = [] if names is None else [name.encode() for name in names]
        offsets = np.cumsum([0, *map(len, encoded)] if encoded else [], dtype=np.int32)
        entries.append({"offsets": offsets, "values": np.frombuffer(b"".join(encoded), np.int8)})
        keys = [name.translate(_SIGNED_ORDER) for name in encoded]
        orders.append(sorted(range(len(keys)), key=keys.__getitem__))
    return {
        "enc": entries,
        "feature_segments": np.cumsum([0, *map(len, orders)] if orders else [], dtype=np.int32),
        "sorted_idx": np.concatenate([[], *orders]).astype(np.int32),
    }


def read_categories(cats: Fields, n_features: int) -> list[CategoryNames | None]:
    entries = cats.items("enc", [])
    if entries and len(entries) != n_features:
        raise cats.fault("enc", f"has {len(entries)} entries for {n_features} features")
    categories = [
        _read_names(Fields(entry, f"the categories of feature {feature}"))
        for feature, entry in enumerate(entries)
    ]
    return categories if any(names is not None for names in categories) else []


def _read_names(entry: Fields) -> CategoryNames | None:
    values = entry.integers("values")
    if "type" in entry:
        dtype = _INTEGER_TYPES.get(entry.count("type"))
        if dtype is None:
            raise entry.fault("type", "is not an integer type")
        return values.astype(dtype) if len(values) else None
    offsets = entry.integers("offsets").astype(np.int64)
    if len(offsets) < 2 and not len(values):
        return None
    bounds = offsets.tolist()
    if bounds[:1] != [0] or bounds[-1] != len(values) or bounds != sorted(bounds):
        raise entry.fault("offsets", f"does not rise from 0 to the names' {len(values)} bytes")
    joined = values.astype(np.uint8).tobytes()
    try:
        return [joined[start:stop].decode() for start, stop in pairwise(bounds)]
    except UnicodeDecodeError:
        # XGBoost 3.1 and 3.2 count characters, then cut the bytes to that count.
        text = joined.decode(errors="ignore")
        lost = sum(stop > len(text) for stop in bounds)
        warnings.warn(
            f"The model file has lost the last {lost} of {entry.where}: XGBoost 3.1 and 3.2 cut "
            "names that are not ASCII. Those categories can be given only as codes.",
            stacklevel=2,
        )
        return [
            text[start:stop] if stop <= len(text) else f"\N{REPLACEMENT CHARACTER}{code}"
            for code, (start, stop) in enumerate(pairwise(bounds))
        ]
