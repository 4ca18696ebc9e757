"""A trained model as plain data: all that XGBoost's model file holds."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.trees.predict.forest import Forest
from gradwood.trees.tree import Tree

#: One feature's category names, in the order of their codes: strings, or an array of integers.
CategoryNames = list[str] | Array


@dataclass
class ModelData:
    """What is saved of a model. Training parameters are not part of it."""

    booster: str = "gbtree"  # or "dart" or "gblinear"
    n_features: int = 0
    n_classes: int = 0  # 0 unless the objective is multi:*
    n_targets: int = 1
    #: (n_outputs,) float32, in prediction space
    base_score: Array = field(default_factory=lambda: np.full(1, 0.5, np.float32))
    boost_from_average: bool = True

    objective: str = "reg:squarederror"
    #: The file's entries beside the name, such as {"reg_loss_param": {"scale_pos_weight": "1"}}.
    #: Unbiased ranking adds "ti+" and "tj-", which are lists of floats.
    objective_parameters: dict[str, Any] = field(default_factory=dict)

    trees: list[Tree] = field(default_factory=list)
    tree_outputs: list[int] = field(default_factory=list)  # 0 for a tree with vector leaves
    #: Round r made trees[round_bounds[r] : round_bounds[r + 1]].
    round_bounds: list[int] = field(default_factory=lambda: [0])
    n_parallel_trees: int = 1
    tree_scales: list[float] | None = None  # dart's weight for each tree

    linear_weights: Array | None = None  # (n_features + 1, n_outputs) float32, the bias last
    linear_rounds: int = 0

    feature_names: list[str] = field(default_factory=list)  # empty, or one for each feature
    feature_types: list[str] = field(default_factory=list)  # likewise
    #: Empty, or one entry for each feature, which is None for a numeric one.
    categories: list[CategoryNames | None] = field(default_factory=list)
    attributes: dict[str, str] = field(default_factory=dict)

    @property
    def n_outputs(self) -> int:
        return max(self.n_classes, self.n_targets, 1)

    @property
    def n_rounds(self) -> int:
        return self.linear_rounds if self.booster == "gblinear" else len(self.round_bounds) - 1

    def forest(self) -> Forest:
        """Build the trees' predictor, which is worth keeping until they change."""
        return Forest(
            self.trees, self.tree_outputs, self.n_outputs, self.n_features, self.tree_scales
        )
