"""Constraints that name features."""

from collections.abc import Mapping, Sequence
from typing import Any

from gradwood.runtime.errors import GradwoodError, suggest


def with_feature_indices(parameters: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Return parsed parameters whose constraints have indices in place of feature names."""

    def index(feature: str | int, parameter: str) -> int:
        if isinstance(feature, str) and feature not in names:
            raise GradwoodError(
                "Constrained features are not a subset of training data feature names: "
                f"{parameter} names {feature!r}, which is not a feature.{suggest(feature, names)}"
            )
        return names.index(feature) if isinstance(feature, str) else feature

    resolved = dict(parameters)
    if isinstance(signs := parameters.get(key := "monotone_constraints"), dict):
        by_index = {index(name, key): sign for name, sign in signs.items()}
        resolved[key] = [by_index.get(feature, 0) for feature in range(len(names))]
    if groups := parameters.get(key := "interaction_constraints"):
        resolved[key] = [[index(feature, key) for feature in group] for group in groups]
    return resolved
