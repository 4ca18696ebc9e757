"""A model body of trees."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np

from gradwood.runtime.errors import GradwoodError
from gradwood.trees.predict.forest import Forest
from gradwood.trees.tree import LEAF, NODE, Tree

#: Trees from the first up to the last, where None means all.
TreeRange = tuple[int, int | None]
ALL_TREES: TreeRange = 0, None


class LayerRangeError(GradwoodError, IndexError):
    """Rounds were asked for that the model doesn't have."""


def check_rounds(begin: int, end: int, n_rounds: int, min_length: int = 0) -> None:
    if not 0 <= begin <= (end or n_rounds) - min_length <= n_rounds - min_length:
        raise LayerRangeError(
            f"Layer index out of range: asked for rounds {begin} up to {end}, and the model has "
            f"{n_rounds}. An end of 0 means all."
        )


@dataclass
class TreeEnsemble:
    """Trees in the order of their rounds."""

    trees: list[Tree] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)  # of each tree; 0 if its leaves are vectors
    #: Round r made trees[round_bounds[r] : round_bounds[r + 1]].
    round_bounds: list[int] = field(default_factory=lambda: [0])
    n_parallel: int = 1  # trees for each output in a round
    scales: list[float] | None = None  # dart's weight for each tree

    @property
    def booster(self) -> str:
        return "gbtree" if self.scales is None else "dart"

    @property
    def n_rounds(self) -> int:
        return len(self.round_bounds) - 1

    @property
    def is_fitted(self) -> bool:
        return bool(self.trees)

    def copy(self) -> Self:
        lists = {name: value[:] for name, value in vars(self).items() if isinstance(value, list)}
        return replace(self, **lists)  # type: ignore[arg-type]

    def append_round(self, trees: list[Tree], outputs: list[int], scales: list[float]) -> None:
        """Add a round in place. With no `scales`, each tree's is 1."""
        self.trees += trees
        self.outputs += outputs
        if self.scales is not None:
            self.scales += scales or [1.0] * len(trees)
        self.round_bounds.append(len(self.trees))

    def tree_range(self, begin: int, end: int) -> TreeRange:
        """Return the trees of rounds [begin, end), where an end of 0 means all."""
        check_rounds(begin, end, self.n_rounds)
        return self.round_bounds[begin], self.round_bounds[end or -1]

    def scorer(self, n_outputs: int, n_features: int, span: TreeRange = ALL_TREES) -> Forest:
        """Flatten the trees for prediction, which is worth keeping until they change."""
        part = slice(*span)
        scales = self.scales and self.scales[part]
        return Forest(self.trees[part], self.outputs[part], n_outputs, n_features, scales)

    def slice(self, begin: int, end: int, step: int) -> Self:
        if step < 1:
            raise GradwoodError(f"A slice's step must be 1 or more, not {step}.")
        check_rounds(begin, end, self.n_rounds, min_length=1)
        return self.take_rounds(range(begin, end or self.n_rounds, step))

    def take_rounds(self, rounds: Iterable[int]) -> Self:
        spans = [range(*self.round_bounds[number : number + 2]) for number in rounds]
        kept = [index for span in spans for index in span]
        return replace(
            self,
            trees=[self.trees[index] for index in kept],
            outputs=[self.outputs[index] for index in kept],
            round_bounds=list(accumulate(map(len, spans), initial=0)),
            scales=None if self.scales is None else [self.scales[index] for index in kept],
        )

    def snapshot(self) -> dict[str, Any]:
        """Return what later rounds may change or add to."""
        return {"rounds": self.n_rounds, "scales": self.scales and self.scales[:], "weights": None}

    def restored(self, snapshot: dict[str, Any]) -> Self:
        body = self.take_rounds(range(snapshot["rounds"]))
        if body.scales is not None:
            body.scales = list(snapshot["scales"] or [1.0] * len(body.trees))
        return body

    def feature_scores(self, kind: str, trees: Iterable[int] | None) -> dict[int, Any]:
        parts = []
        for index in range(len(self.trees)) if trees is None else trees:
            if not 0 <= index < len(self.trees):
                raise IndexError(f"There is no tree {index}: the model has {len(self.trees)}.")
            parts.append(self.trees[index].nodes.tobytes())
        nodes = np.frombuffer(b"".join(parts), NODE)
        splits = nodes[nodes["left"] != LEAF]  # what is pruned away is left as leaves
        used, places, counts = np.unique(splits["feature"], return_inverse=True, return_counts=True)
        scores = counts.astype(np.float64)
        if kind != "weight":
            totals = np.bincount(places, splits[kind.removeprefix("total_")])
            scores = totals / (1 if kind.startswith("total_") else counts)
        return dict(zip(used.tolist(), scores.tolist(), strict=True))


def reachable_nodes(tree: Tree) -> list[int]:
    """Return the nodes that the root reaches, breadth first. Pruning leaves others behind."""
    left, right, order = tree.nodes["left"].tolist(), tree.nodes["right"].tolist(), [0]
    for node in order:
        if left[node] != LEAF:
            order += left[node], right[node]
    return order


def mean_ensemble(bodies: Sequence[TreeEnsemble]) -> TreeEnsemble:
    """Return trees whose sum is the mean of ensembles that have the same rounds and outputs."""
    first, count, share = bodies[0], len(bodies), np.float32(1 / len(bodies))

    def interleaved(lists: Iterable[list[Any]]) -> list[Any]:  # as parallel trees lie
        return [item for items in zip(*lists, strict=True) for item in items]

    trees = interleaved(body.trees for body in bodies)
    return TreeEnsemble(
        [tree._replace(values=tree.values * share) for tree in trees],
        interleaved(body.outputs for body in bodies),
        [bound * count for bound in first.round_bounds],
        first.n_parallel * count,
        None if first.scales is None else interleaved(body.scales or [] for body in bodies),
    )
