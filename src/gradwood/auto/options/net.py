"""The net's defaults, and the user's changes to them. They depend on a table's shape alone."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from gradwood.boost.param_types import integer, number
from gradwood.runtime.errors import GradwoodError

NET_KINDS = {
    "net_members": integer(1, 64),
    "net_width": integer(1, 2048),
    "net_depth": integer(1, 8),
    "net_embedding": integer(1, 64),
    "net_pieces": integer(0, 256),
    "net_epochs": integer(1),
    "net_patience": integer(1),
    "net_batch_size": integer(1),
    "net_learning_rate": number(0, 1, above=True),
    "net_weight_decay": number(0, 1),
}

# A blend would break what these promise of its trees.
_PROMISES = ("monotone_constraints", "interaction_constraints")
_FOR_BOTH = (
    *("folds", "target_means", "min_level_rows", "objective", "quantile_alpha", "eval_metric"),
    *("seed", "random_state", "nthread", "n_jobs"),
)
_ROWS_TO_VISIT = 2_000_000  # by all folds together: some 30 seconds of one core


def check_changes(names: Iterable[str], model: str) -> None:
    """Refuse the parameters that this kind of model would have to ignore."""
    for name in names:
        if model == "trees" and name in NET_KINDS:
            raise GradwoodError(f"{name} is for a net. Add --model net or --model blend.")
        if model != "trees" and name in _PROMISES:
            raise GradwoodError(f"A net can't keep to {name}. Use --model trees.")
        if model == "net" and name not in (*NET_KINDS, *_FOR_BOTH):
            raise GradwoodError(
                f"{name} is for trees, and --model net has none. The net's own parameters are "
                f"{', '.join(NET_KINDS)}."
            )


def net_parameters(
    changes: Mapping[str, Any], n_rows: int, n_features: int, n_folds: int
) -> dict[str, Any]:
    """Return the defaults for folds of `n_rows` each, under the user's changes."""
    visits = n_rows * n_folds
    return {
        "net_members": 4 if visits < 40_000 else 2,
        "net_width": 128,
        "net_depth": 3,
        "net_embedding": 6 if n_features <= 30 else 4 if n_features <= 100 else 2,
        "net_pieces": 64 if n_features <= 100 else 16 if n_features <= 500 else 0,
        "net_epochs": min(max(round(_ROWS_TO_VISIT / visits), 12), 40),
        "net_patience": 6,
        "net_batch_size": min(max(2 ** round(math.log2(n_rows / 12)), 16), 512),
        "net_learning_rate": 0.012,
        "net_weight_decay": 0.3,
        **changes,
    }
