"""What makes a model's predictions: trees, a net, or a blend of the two."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradwood.auto.model.net import Net
from gradwood.auto.model.trees import Trees
from gradwood.matrix.forms import Matrix
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables import Feature


@dataclass(frozen=True)
class Members:
    """At least one of `trees` and `net` is there. `net_weight` is the net's share, from 0 to 1."""

    trees: Trees | None = None
    net: Net | None = None
    net_weight: float = 0.0

    @property
    def kind(self) -> str:
        return "trees" if self.net is None else "net" if self.trees is None else "blend"

    @property
    def first(self) -> Trees | Net:
        """The member to ask for what both have in common."""
        first = self.trees or self.net
        assert first is not None
        return first

    @property
    def parameters(self) -> dict[str, Any]:
        of_trees = self.trees.parameters if self.trees else {}
        return {**of_trees, **(self.net.parameters if self.net else {})}

    def predict(self, x: Matrix) -> Array:
        """Return (rows, outputs) predictions; for two classes, the positive one's probability."""
        if self.trees is None or self.net is None or not self.net_weight:
            return self.first.predict(x)
        return blended(self.trees.predict(x), self.net.predict(x), self.net_weight)

    def gains(self, features: Sequence[Feature]) -> dict[int, float]:
        """Return how much each feature matters: to the trees if there are any, else to the net."""
        if isinstance(first := self.first, Trees):
            return first.gains
        widths = Counter(feature.column for feature in features)
        return {
            index: first.importance[feature.column] / widths[feature.column]
            for index, feature in enumerate(features)
            if feature.column in first.importance
        }

    def only_trees(self, purpose: str) -> Trees:
        """Return the trees if they are the whole model, and otherwise say what can't be done."""
        if self.trees is None or self.net is not None:
            what = "is a net" if self.trees is None else "is a blend, which holds a net"
            raise GradwoodError(
                f"{purpose} serves only trees, and this model {what}. Train with --model trees."
            )
        return self.trees


def blended(of_trees: Array, of_net: Array, net_weight: float) -> Array:
    """Return the weighted mean. Taken in float64, it stays between the two, and so in range."""
    return (of_trees + net_weight * (of_net.astype(np.float64) - of_trees)).astype(np.float32)
