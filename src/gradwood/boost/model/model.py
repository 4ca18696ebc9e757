"""A trained model as plain data, whatever file it came from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from gradwood.boost.model.linear import LinearModel
from gradwood.boost.model.tree_ensemble import TreeEnsemble
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, suggest
from gradwood.trees.tree import Tree

FEATURE_TYPES = ("int", "float", "i", "q", "c")
IMPORTANCE_TYPES = ("weight", "gain", "cover", "total_gain", "total_cover")

#: What turns features into margins.
ModelBody = TreeEnsemble | LinearModel
#: One feature's category names, in the order of their codes: strings, or an array of integers.
CategoryNames = list[str] | Array
#: For each feature, its categories in the order of their codes, or None if it is numeric.
ColumnCategories = tuple[tuple[Any, ...] | None, ...]


@dataclass(frozen=True)
class FeatureInfo:
    """The features that a model takes. Each list is empty, or has an entry for each feature."""

    count: int = 0
    names: list[str] = field(default_factory=list)
    types: list[str] = field(default_factory=list)
    categories: list[CategoryNames | None] = field(default_factory=list)  # None if numeric

    @cached_property
    def column_categories(self) -> ColumnCategories | None:
        """The categories in the form that a frame's matrix has them, if there are any."""
        columns = tuple(
            None if names is None else tuple(names if isinstance(names, list) else names.tolist())
            for names in self.categories
        )
        return columns if any(column is not None for column in columns) else None


@dataclass
class BoostedModel:
    """What is saved of a model. Training parameters are not part of it."""

    body: ModelBody = field(default_factory=TreeEnsemble)
    objective: str = "reg:squarederror"
    features: FeatureInfo = field(default_factory=FeatureInfo)
    #: What `Objective.saved_state` returned: {"reg_loss_param": {"scale_pos_weight": "1"}}.
    objective_state: dict[str, Any] = field(default_factory=dict)
    n_classes: int = 0  # 0 unless the objective is multi:*
    n_targets: int = 1
    #: (n_outputs,) float32, in prediction space
    base_score: Array = field(default_factory=lambda: np.full(1, 0.5, np.float32))
    boost_from_average: bool = True
    attributes: dict[str, str] = field(default_factory=dict)

    @property
    def n_features(self) -> int:
        return self.features.count

    @property
    def n_outputs(self) -> int:
        return max(self.n_classes, self.n_targets, 1)

    @property
    def n_rounds(self) -> int:
        return self.body.n_rounds

    @property
    def trees(self) -> Sequence[Tree]:
        return self.body.trees

    @property
    def tree_body(self) -> TreeEnsemble:
        """The body, for code that knows it to be trees."""
        assert isinstance(self.body, TreeEnsemble)
        return self.body

    @property
    def objective_parameters(self) -> dict[str, Any]:
        """The objective's saved parameters, by name."""
        blocks = [block for block in self.objective_state.values() if isinstance(block, dict)]
        saved = {name: text for block in blocks for name, text in block.items()}
        return saved | ({"num_class": self.n_classes} if self.n_classes else {})

    def copy(self) -> Self:
        """Return a model that can change independently. Arrays never change, and are shared."""
        return replace(self, body=self.body.copy(), attributes=dict(self.attributes))

    def slice(self, begin: int, end: int, step: int = 1) -> Self:
        """Return rounds range(begin, end, step), where an end of 0 means all."""
        outdated = ("best_iteration", "best_score")  # they count the old rounds
        kept = {name: text for name, text in self.attributes.items() if name not in outdated}
        return replace(self, body=self.body.slice(begin, end, step), attributes=kept)

    def feature_scores(self, kind: str, trees: Iterable[int] | None = None) -> dict[int, Any]:
        """Return each used feature's importance, in all the trees or in those listed."""
        if kind not in IMPORTANCE_TYPES:
            raise GradwoodError(
                f"Unknown feature importance type {kind!r}.{suggest(str(kind), IMPORTANCE_TYPES)} "
                f"The types are: {', '.join(IMPORTANCE_TYPES)}."
            )
        return self.body.feature_scores(kind, trees)
