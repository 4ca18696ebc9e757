"""The net's parameters. Their defaults depend only on the table's shape."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from gradwood.boost.param_types import integer, number
from gradwood.runtime.errors import GradwoodError, Option

NET_PARAMETERS = {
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

USE_TREES = "Use ", Option("model", "trees"), "."

# A net ignores these, so a blend would violate them too.
_CONSTRAINTS = ("monotone_constraints", "interaction_constraints")
_SHARED_WITH_TREES = (
    *("folds", "target_means", "min_level_rows", "objective", "quantile_alpha", "eval_metric"),
    *("seed", "random_state", "nthread", "n_jobs"),
)
_ROWS_TO_VISIT = 2_000_000  # by all folds together: some 30 seconds of one core


def is_for_a_net(name: str) -> bool:
    return name in NET_PARAMETERS or name in _SHARED_WITH_TREES


def check_model_parameters(names: Iterable[str], model: str) -> None:
    """Refuse the parameters that this kind of model would have to ignore."""
    for name in names:
        if model == "trees" and name in NET_PARAMETERS:
            net, blend = Option("model", "net"), Option("model", "blend")
            raise GradwoodError(f"{name} is for a net. Add ", net, " or ", blend, ".")
        if model != "trees" and name in _CONSTRAINTS:
            raise GradwoodError(f"A net can't keep to {name}. ", *USE_TREES)
        if model == "net" and not is_for_a_net(name):
            advice = f" has none. The net's parameters are {', '.join(NET_PARAMETERS)}."
            raise GradwoodError(f"{name} is for trees, and ", Option("model", "net"), advice)


def net_parameters(
    changes: Mapping[str, Any], n_rows: int, n_features: int, n_folds: int
) -> dict[str, Any]:
    """Return the defaults for folds of `n_rows` each, overridden by the user's."""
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
