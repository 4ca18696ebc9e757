"""What every member of a blend has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from gradwood.auto.data.encoder import Encoding
from gradwood.auto.model.derived.features import Derived
from gradwood.matrix.forms import Matrix
from gradwood.runtime.arrays import Array
from gradwood.tables import Feature

#: A member's entry in the manifest, and its files by name.
StoredMember = tuple[dict[str, Any], dict[str, bytes]]


@dataclass(frozen=True, kw_only=True)
class Member(ABC):
    """Takes the schema's matrix, adds its derived features, and answers in the schema's terms."""

    kind: ClassVar[str]
    curve_unit: ClassVar[str]
    importance_caption: ClassVar[str]

    threads: int | None
    derived: Derived = field(default_factory=Derived)
    parameters: Mapping[str, Any] = field(default_factory=dict)
    curves: Mapping[str, Sequence[float]] = field(default_factory=dict)

    @property
    @abstractmethod
    def n_outputs(self) -> int: ...

    @property
    @abstractmethod
    def quantiles(self) -> Sequence[float]: ...

    @property
    @abstractmethod
    def rounds(self) -> int:
        """The rounds or epochs that training kept."""

    @abstractmethod
    def predict(self, x: Matrix) -> Array:
        """Return (rows, outputs) predictions; for two classes, the positive one's probability."""

    @abstractmethod
    def importance(self, features: Sequence[Feature]) -> dict[int, float]:
        """Return how much each feature that is used matters, by its index."""

    @abstractmethod
    def describe(self, weight: float) -> tuple[str, dict[str, Any]]:
        """Return a phrase such as "40 trees", and this member's part of `Model.inspect`."""

    @abstractmethod
    def to_stored(self, weight: float) -> StoredMember: ...

    @classmethod
    @abstractmethod
    def from_stored(cls, stored: StoredMember, encoding: Encoding, threads: int | None) -> Self: ...
