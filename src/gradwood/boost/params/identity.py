"""Whether two runs have the same parameters: on two workers, or before and after a resume."""

from collections.abc import Mapping
from typing import Any

from gradwood.boost.param_types import as_text

#: These never change the model, so they may differ.
INCIDENTAL = ("nthread", "device", "verbosity", "validate_parameters")
#: Parameters that an earlier release's checkpoints lack, and the text of the value it trained by.
_ADDED = {"min_data_in_leaf": "0", "refit_leaves": "0", "split_projections": "0"}


def as_texts(parameters: Mapping[str, Any]) -> dict[str, str]:
    return {name: as_text(value) for name, value in parameters.items()}


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Return the names whose values differ, in `first`'s order. Incidental ones don't count."""
    names = (name for name in {**first, **second} if name not in INCIDENTAL)
    first, second = {**_ADDED, **first}, {**_ADDED, **second}
    return [name for name in names if first.get(name) != second.get(name)]
