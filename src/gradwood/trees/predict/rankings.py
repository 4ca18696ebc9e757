"""A forest's splits as tests on bytes.

A value matters only by its rank among the forest's thresholds for its feature, and a rank fits a
byte. The SIMD kernel keeps a table of such bytes, with a line for each ranking and a column for
each row of a block.
"""

from typing import NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.trees.topology import spans
from gradwood.trees.tree import LEAF

#: Rows in a block: the lines of a typical forest then stay in the first-level cache.
BLOCK = 512

#: Ranks are stored less 128, as not every processor compares unsigned bytes.
LOWEST, HIGHEST = -128, 127

#: The table's lines: one that holds -1, then seven for categorical splits to match into. The
#: rankings follow, with missing values lowest, then again with them highest.
FIRST_MATCH, FIRST_RANKING = 1, 8

#: Thresholds in one ranking; a feature with more has several. A category c lies between the
#: thresholds c and c + 1, and its ranks must leave 127 free to stand for a missing value.
_MAX_THRESHOLDS, _MAX_CATEGORIES = 255, 125


class Rankings(NamedTuple):
    features: Array  # (n_rankings,) int64
    thresholds: Array  # (n_rankings, 272) float32: 256 that ascend, padded with NaN; every 16th


class SplitTests(NamedTuple):
    """A numeric split sends right the ranks above its limit in its line.

    A categorical one has a match for each ranking that its set reaches into: 128 bits, of which
    rank r is bit r >> 4 of byte r & 15. It sends right the members of any of them.
    """

    lines: Array
    limits: Array
    match_nodes: Array  # ascending
    match_lines: Array
    match_members: Array  # (n_matches, 4) int32

    def of_splits(self, nodes: Array, is_split: Array) -> "SplitTests":
        """Return the tests of some ascending nodes. Where not `is_split`, every row goes left."""
        numbers = np.full(len(self.lines), -1)
        numbers[nodes[is_split]] = np.flatnonzero(is_split)
        kept = numbers[self.match_nodes] >= 0
        return SplitTests(
            self.lines[nodes] * is_split,
            np.where(is_split, self.limits[nodes], HIGHEST),
            numbers[self.match_nodes[kept]],
            self.match_lines[kept],
            self.match_members[kept],
        )


def rank_splits(nodes: Array, categories: Array) -> tuple[Rankings, SplitTests]:
    is_split, has_set = nodes["left"] != LEAF, nodes["set_size"] > 0
    numeric, categorical = np.flatnonzero(is_split & ~has_set), np.flatnonzero(is_split & has_set)
    keys = _keys(nodes["feature"][numeric], nodes["threshold"][numeric])
    features, thresholds, ranking, position = _group(keys, _MAX_THRESHOLDS, overlap=0)

    sizes = nodes["set_size"][categorical]
    owners = np.repeat(categorical, sizes)
    codes = categories[spans(nodes["set_start"][categorical], sizes)]
    # Sets repeat the same few categories, so these are ranked once each.
    pairs = np.repeat(nodes["feature"][categorical].astype(np.int64) << 32, sizes) + codes
    known = np.unique(pairs)
    keys = np.concatenate([_keys(known >> 32, (known & 0xFFFFFFFF) + edge) for edge in (0, 1)])
    set_features, set_thresholds, set_ranking, set_place = _group(keys, _MAX_CATEGORIES, overlap=1)
    of_code = np.searchsorted(known, pairs)
    set_ranking, set_rank = (set_ranking + len(features))[of_code], (set_place + 1)[of_code]

    features = np.concatenate([features, set_features])
    thresholds = np.concatenate([thresholds, set_thresholds])
    half = FIRST_RANKING + len(features) * (nodes["default_left"] == 0)
    lines, limits = np.zeros(len(nodes), np.int64), np.full(len(nodes), HIGHEST)
    lines[numeric], limits[numeric] = half[numeric] + ranking, LOWEST + position
    limits[categorical] = -1

    is_first = np.diff(owners * len(features) + set_ranking, prepend=-1) != 0
    members = np.zeros((np.count_nonzero(is_first), 128), bool)
    members[np.cumsum(is_first) - 1, (set_rank & 15) * 8 + (set_rank >> 4)] = True
    members[:, 127] = True
    packed = np.packbits(members, axis=1, bitorder="little").view(np.int32)
    match_nodes = owners[is_first]
    match_lines = half[match_nodes] + set_ranking[is_first]
    tests = SplitTests(lines, limits, match_nodes, match_lines, packed)
    return Rankings(features, np.hstack([thresholds, thresholds[:, 15::16]])), tests


def _keys(features: Array, values: Array) -> Array:
    """Pack features and float32 values into integers that sort as the pairs do."""
    bits = values.astype(np.float32).view(np.int32).astype(np.int64)
    return (features.astype(np.int64) << 32) + np.where(bits < 0, ~bits, bits + 2**31)


def _group(keys: Array, stride: int, overlap: int) -> tuple[Array, Array, Array, Array]:
    """Divide each feature's distinct thresholds into rankings that start `stride` apart.

    Return the rankings' features and thresholds, and each key's ranking and position in it.
    """
    distinct, of_key = np.unique(keys, return_inverse=True)
    feature, ordered = distinct >> 32, distinct & 0xFFFFFFFF
    value = np.where(ordered < 2**31, ~ordered, ordered - 2**31).astype(np.int32).view(np.float32)
    index = np.arange(len(distinct)) - np.searchsorted(feature, feature)
    position = index % stride
    ranking = np.cumsum(position == 0) - 1
    thresholds = np.full((np.count_nonzero(position == 0), 256), np.nan, np.float32)
    thresholds[ranking, position] = value
    if overlap:
        continued = (position == 0) & (index > 0)
        thresholds[ranking[continued] - 1, stride] = value[continued]
    return feature[position == 0], thresholds, ranking[of_key], position[of_key]
