"""How much a model uses each feature."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gradwood.boost.model.model import ModelData
from gradwood.runtime.errors import GradwoodError, suggest
from gradwood.trees.tree import LEAF, NODE

IMPORTANCE_TYPES = ("weight", "gain", "cover", "total_gain", "total_cover")


def feature_scores(model: ModelData, kind: str, trees: Iterable[int] | None) -> dict[int, Any]:
    """Return each used feature's score; for gblinear, its coefficient or one for each output."""
    if kind not in IMPORTANCE_TYPES:
        raise GradwoodError(
            f"Unknown feature importance type {kind!r}.{suggest(str(kind), IMPORTANCE_TYPES)} "
            f"The types are: {', '.join(IMPORTANCE_TYPES)}."
        )
    if model.linear_weights is not None:
        if kind != "weight" or trees is not None:
            raise GradwoodError("gblinear has no trees, and only the importance type 'weight'.")
        weights = model.linear_weights[:-1]
        return dict(enumerate((weights[:, 0] if model.n_outputs == 1 else weights).tolist()))

    parts = []
    for index in range(len(model.trees)) if trees is None else trees:
        if not 0 <= index < len(model.trees):
            raise IndexError(f"There is no tree {index}: the model has {len(model.trees)}.")
        parts.append(model.trees[index].nodes.tobytes())
    nodes = np.frombuffer(b"".join(parts), NODE)
    is_split = nodes["left"] != LEAF  # what is pruned away, here or in a file, is left as leaves
    features = nodes["feature"][is_split]
    used, position, counts = np.unique(features, return_inverse=True, return_counts=True)
    if kind == "weight":
        scores = counts.astype(np.float64)
    else:
        totals = np.bincount(position, nodes[kind.removeprefix("total_")][is_split])
        scores = totals / (1 if kind.startswith("total_") else counts)
    return dict(zip(used.tolist(), scores.tolist(), strict=True))
