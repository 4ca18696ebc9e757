"""The names of categories, and which feature each list of them belongs to.

LightGBM keeps a list for each pandas column of the `category` type, in order, but not whose it is.
Those are the categorical features, unless some were ordered, or were chosen by hand.
"""

import re
from collections.abc import Sequence

import msgspec
import numpy as np

from gradwood.boost.formats.lightgbm.sections import DamageError
from gradwood.runtime.errors import GradwoodError

Names = list[str | bool | int | float]

_LISTS = re.compile(r"^pandas_categorical:(.*)", re.MULTILINE)
_DECLARED = re.compile(r"^\[categorical_feature: ([0-9]{1,9}(?:,[0-9]{1,9})*)\]", re.MULTILINE)
_CODES = re.compile(r"-?[0-9]{1,10}(:-?[0-9]{1,10})*").fullmatch
_WHOLE_RANGE = re.compile(r"\[([0-9]{1,10}:[0-9]{1,10})\]").fullmatch
_MAX_PAIRS = 10**7  # of a feature and a list


def names_by_feature(trailer: str, infos: Sequence[str]) -> dict[int, Names]:
    """`infos` has each feature's codes ("0:2:1"), its range ("[0:2.5]"), or "none" if unused."""
    try:
        text = found[1] if (found := _LISTS.search(trailer)) else "null"
        lists = msgspec.json.decode(text, type=list[Names] | None)
    except msgspec.DecodeError as error:
        raise DamageError(f"its pandas_categorical is not lists of names ({error})") from None
    if not lists:
        return {}
    declared = {index for index, info in enumerate(infos) if _CODES(info)}
    if found := _DECLARED.search(trailer):
        declared |= {index for index in map(int, found[1].split(",")) if index < len(infos)}
    features = sorted(declared) if len(lists) <= len(declared) else range(len(infos))
    required = declared if len(lists) >= len(declared) else set()
    owners = _only_match(features, required, infos, np.array(list(map(len, lists))))
    if owners is None:
        raise GradwoodError(
            "it does not show which columns its lists of categories belong to, which happens with "
            "ordered categories, or a categorical_feature that differs from the frame's. Remove "
            "its last line, pandas_categorical, and give those columns as their codes."
        )
    return dict(zip(owners, lists, strict=True))


def _only_match(
    features: Sequence[int], required: set[int], infos: Sequence[str], sizes: np.ndarray
) -> list[int] | None:
    """Return each list's feature, if there is just one way to place them in order."""
    if len(features) == len(sizes):
        fit = [_codes_needed(infos[at]) <= size for at, size in zip(features, sizes, strict=True)]
        return list(features) if all(fit) else None
    if len(features) * len(sizes) > _MAX_PAIRS:
        return None
    # ways[i, j]: in how many ways (0, 1 or several) the first i features take the first j lists.
    ways = np.zeros((len(features) + 1, len(sizes) + 1), np.int8)
    ways[0, 0] = 1
    for before, after, feature in zip(ways, ways[1:], features, strict=False):
        after[:] = before * (feature not in required)
        after[1:] = np.minimum(
            after[1:] + before[:-1] * (_codes_needed(infos[feature]) <= sizes), 2
        )
    if ways[-1, -1] != 1:
        return None
    owners: list[int] = []
    for index, feature in reversed(list(enumerate(features))):
        if feature in required or not ways[index, len(sizes) - len(owners)]:
            owners.append(feature)
    return owners[::-1]


def _codes_needed(info: str) -> float:
    """Return the fewest names that cover a feature's values; infinity if they aren't codes."""
    if info == "none":
        return 0
    codes = found[1] if (found := _WHOLE_RANGE(info)) else info
    return max(map(int, codes.split(":"))) + 1 if _CODES(codes) else np.inf
