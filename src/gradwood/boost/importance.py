"""How much a model uses each feature."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gradwood.boost.model import ModelData
from gradwood.boost.revision import splits_by_depth
from gradwood.runtime.errors import GradwoodError, suggest
from gradwood.trees.tree import NODE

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

    parts = [np.empty(0, NODE)]
    for index in range(len(model.trees)) if trees is None else trees:
        if not 0 <= index < len(model.trees):
            raise IndexError(f"There is no tree {index}: the model has {len(model.trees)}.")
        tree = model.trees[index]
        if levels := splits_by_depth(tree):
            parts.append(tree.nodes[np.concatenate(levels)])
    splits = np.frombuffer(b"".join(part.tobytes() for part in parts), NODE)
    used, position, counts = np.unique(splits["feature"], return_inverse=True, return_counts=True)
    if kind == "weight":
        scores = counts.astype(np.float64)
    else:
        totals = np.bincount(position, splits[kind.removeprefix("total_")])
        scores = totals / (1 if kind.startswith("total_") else counts)
    return dict(zip(used.tolist(), scores.tolist(), strict=True))
