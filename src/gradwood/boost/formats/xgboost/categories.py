"""The names of categories, in the file's `cats` object."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from gradwood.boost.formats.xgboost.cut_names import split_by_characters
from gradwood.boost.formats.xgboost.fields import Fields
from gradwood.boost.model.model import CategoryNames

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


def read_categories(cats: Fields, n_features: int, version: Any) -> list[CategoryNames | None]:
    by_characters = isinstance(version, list) and version[:2] in ([3, 1], [3, 2], [3, 3])
    entries = cats.items("enc", [])
    if entries and len(entries) != n_features:
        raise cats.error("enc", f"has {len(entries)} entries for {n_features} features")
    categories = [
        _read_names(Fields(entry, f"the categories of feature {feature}"), by_characters)
        for feature, entry in enumerate(entries)
    ]
    return categories if any(names is not None for names in categories) else []


def _read_names(entry: Fields, by_characters: bool) -> CategoryNames | None:
    values = entry.integers("values")
    if "type" in entry:
        dtype = _INTEGER_TYPES.get(entry.count("type"))
        if dtype is None:
            raise entry.error("type", "is not an integer type")
        return values.astype(dtype) if len(values) else None
    offsets = entry.integers("offsets").astype(np.int64)
    if len(offsets) < 2 and not len(values):
        return None
    bounds = offsets.tolist()
    if bounds[:1] != [0] or bounds[-1] != len(values) or bounds != sorted(bounds):
        raise entry.error("offsets", f"does not rise from 0 to the names' {len(values)} bytes")
    joined = values.astype(np.uint8).tobytes()
    if not by_characters:
        with suppress(UnicodeDecodeError):  # a later release may have saved such a file again
            return [joined[start:stop].decode() for start, stop in pairwise(bounds)]
    return split_by_characters(joined, bounds)
