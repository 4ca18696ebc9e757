"""Parents, depths and levels of the nodes of many trees at once."""

from typing import NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.trees.tree import LEAF


class Ancestry(NamedTuple):
    """For each node: its parent, its topmost ancestor (either is itself if none), and its depth."""

    parent: Array
    top: Array
    depth: Array


def ancestry(left: Array, right: Array) -> Ancestry:
    """Trace nodes upwards, given their children's numbers. In a cycle, `top` has a parent."""
    splits = np.flatnonzero(left != LEAF)
    parent = np.arange(len(left))
    parent[left[splits]] = parent[right[splits]] = splits
    top, depth = parent, (parent != np.arange(len(left))).astype(np.int64)
    # Each pass doubles the distance covered, so even a chain of a million nodes takes only twenty.
    for _ in range(len(left).bit_length()):
        remaining = depth[top]
        if not remaining.any():
            break
        top, depth = top[top], depth + remaining
    return Ancestry(parent, top, depth)


def levels(depth: Array, nodes: Array) -> list[Array]:
    """Group the given nodes by their depth, from the roots down."""
    depths = depth[nodes]
    return np.split(nodes[np.argsort(depths, kind="stable")], np.cumsum(np.bincount(depths))[:-1])


def starts_of(sizes: Array) -> Array:
    """Return where each of consecutive runs of the given sizes starts."""
    return np.cumsum(sizes) - sizes


def spans(starts: Array, sizes: Array) -> Array:
    """Return the ranges [start, start + size), joined."""
    return np.repeat(starts - starts_of(sizes), sizes) + np.arange(sizes.sum())
