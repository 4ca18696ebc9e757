"""Named metrics over a whole validation set."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from gradwood.metrics import Labels, get_metric
from gradwood.runtime.errors import GradwoodError

_OF_PROBABILITIES = ("logloss", "mlogloss", "error")


class Scorer(NamedTuple):
    score: Callable[[Any, Any], Any]
    maximize: bool


def built_in(name: str) -> Scorer:
    """Return one of the metrics that trees use, such as "rmse", "merror" or "auc"."""
    try:
        metric = get_metric(name)
    except GradwoodError as error:
        raise GradwoodError(f"{error} For any other, pass fn(outputs, targets) too.") from None

    def score(outputs: Any, targets: Any) -> float:
        if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
            raise GradwoodError(
                f"The metric {name!r} needs one tensor of outputs and one of targets. "
                "For nested ones, give add_metric a function."
            )
        if name in _OF_PROBABILITIES and ((outputs < 0) | (outputs > 1)).any():
            warnings.warn(
                f"The metric {name!r} takes probabilities, and some outputs lie outside 0 to 1. "
                "If they are logits, give add_metric a function that applies sigmoid or softmax.",
                stacklevel=2,
            )
        return metric(outputs.float().numpy(), Labels(targets.float().numpy()))

    return Scorer(score, metric.maximize)
