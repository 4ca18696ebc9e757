"""The table of members, and the weighted mean of them that makes a model's predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from gradwood.auto.data.encoder import Encoding
from gradwood.auto.model.members.base import Member
from gradwood.auto.model.members.net import Net
from gradwood.auto.model.members.trees import Trees
from gradwood.matrix.forms import Matrix
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, Option

#: Each kind of member, in their order in a blend.
MEMBERS: dict[str, type[Member]] = {"trees": Trees, "net": Net}


@dataclass(frozen=True)
class Blend:
    """One member or several, with weights that add up to 1."""

    members: Sequence[Member]
    weights: Sequence[float] = (1.0,)

    @property
    def first(self) -> Member:
        """The member to ask for what all have in common, and for importance."""
        return self.members[0]

    @property
    def kind(self) -> str:
        return self.first.kind if len(self.members) == 1 else "blend"

    @property
    def trees(self) -> Trees | None:
        return self.first if isinstance(self.first, Trees) else None

    @property
    def parameters(self) -> dict[str, Any]:
        return dict(item for member in self.members for item in member.parameters.items())

    def predict(self, x: Matrix) -> Array:
        others = zip(self.members[1:], self.weights[1:], strict=True)
        return blended(self.first.predict(x), *((m.predict(x), w) for m, w in others if w))

    def only_trees(self, purpose: str) -> Trees:
        """Return the trees if they are the whole model, and otherwise refuse `purpose`."""
        if self.trees is None or len(self.members) > 1:
            what = "a net" if self.trees is None else "a blend, which holds a net"
            cause = f"{purpose} supports only trees, and this model is {what}."
            raise GradwoodError(cause, " Train with ", Option("model", "trees"), ".")
        return self.trees

    @classmethod
    def from_stored(
        cls, entries: list[Any], files: dict[str, bytes], encoding: Encoding, threads: int | None
    ) -> "Blend":
        kinds = [msgspec.convert(entry["kind"], str) for entry in entries]
        weights = [msgspec.convert(entry["weight"], float) for entry in entries]
        if not kinds or kinds != [kind for kind in MEMBERS if kind in kinds]:
            raise GradwoodError(f"its members must be some of {', '.join(MEMBERS)}, in that order.")
        if not (min(weights) >= 0 and math.isclose(sum(weights), 1)):
            raise GradwoodError("its members' weights do not add up to 1.")
        members = [MEMBERS[e["kind"]].from_stored((e, files), encoding, threads) for e in entries]
        return cls(members, weights)


def blended(first: Array, *others: tuple[Array, float]) -> Array:
    """Return the weighted mean. Taken in float64, it stays within the members' range."""
    moves = (weight * (outputs.astype(np.float64) - first) for outputs, weight in others)
    return sum(moves, first).astype(np.float32) if others else first
