"""Named metrics, computed over the entire validation set."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gradwood.loop.callbacks.monitor import declared_direction
from gradwood.metrics import METRICS, Labels, get_metric
from gradwood.nets.data.joining import joined
from gradwood.runtime.distributed.plain_data import UnknownClassError
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import current

_OF_PROBABILITIES = ("logloss", "mlogloss", "error", "error@0.5")
# The losses that say what the outputs are, and what makes probabilities of those.
_LINKS: list[tuple[type, Any, Callable[[Tensor], Tensor]]] = [
    (nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits, torch.sigmoid),
    (nn.CrossEntropyLoss, functional.cross_entropy, partial(torch.softmax, dim=1)),
    (nn.NLLLoss, functional.nll_loss, torch.exp),
]


class NetMetric(NamedTuple):
    score: Callable[[Any, Any], Any]
    maximize: bool | None  # None if unknown


Scorer = NetMetric  # its name in a Trainer that 0.1.0 pickled


class StreamingMetric:
    """An object with `update`, `compute` and `reset`. A collection gives several scores."""

    def __init__(self, name: str, metric: Any, maximize: bool | None) -> None:
        self.name, self.metric, self.maximize = name, metric, maximize

    @staticmethod
    def accepts(metric: Any) -> bool:
        methods = (getattr(metric, name, None) for name in ("update", "compute", "reset"))
        return all(map(callable, methods)) and not isinstance(metric, type)

    def start(self, device: torch.device) -> None:
        if isinstance(self.metric, nn.Module):
            self.metric.to(device)
        self.metric.reset()

    def finish(self) -> dict[str, float]:
        scores = dict(_flattened(self.name, self.metric.compute()))
        self.metric.reset()
        return scores

    def directions(self) -> dict[str, bool | None]:
        """Say whether higher is better, for each name that its scores begin with."""
        members = self.metric.items() if hasattr(self.metric, "items") else [("", self.metric)]
        return {
            _joined_name(self.name, key): self.maximize
            if self.maximize is not None
            else direction_of(key or self.name, member)
            for key, member in members
        }


def _flattened(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if hasattr(value, "shape") and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, list | tuple) or hasattr(value, "shape"):  # such as one for each class
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _flattened(_joined_name(name, key), part)
    else:
        yield name, float(value)


def _joined_name(name: str, key: object) -> str:
    return "_".join(filter(None, (name, str(key))))


def scores_of(
    batches: list[tuple[Any, Any, int | None]], metrics: dict[str, NetMetric]
) -> dict[str, float]:
    """Score every worker's batches as one. Each is its outputs, its targets and their count."""
    if not metrics:
        return {}
    workers, scores = current(), None
    try:
        gathered = workers.gather(batches)
    except UnknownClassError:  # a worker with no batch has never seen the outputs' class
        if batches:
            raise
    else:
        outputs, targets, counts = zip(*chain.from_iterable(gathered), strict=True)
        arguments = joined(outputs, counts), joined(targets, counts)
        scores = {name: float(metric.score(*arguments)) for name, metric in metrics.items()}
    return next(filter(None, workers.gather(scores)))


def direction_of(name: str, fn: Any) -> bool | None:
    """Say whether higher is better, as the metric declares or else by a built-in one's name."""
    if (declared := declared_direction(fn)) is not None:
        return declared
    entry = METRICS.get(name.partition("@")[0])
    return None if entry is None else entry.maximize


def built_in(name: str, loss_fn: Callable[[], Any]) -> NetMetric:
    """Return one of the metrics that trees use, such as "rmse", "merror" or "auc"."""
    try:
        metric = get_metric(name)
    except GradwoodError as error:
        raise GradwoodError(error, " For any other, pass fn(outputs, targets) too.") from None

    def score(outputs: Any, targets: Any) -> float:
        outputs, targets = _as_floats(name, outputs), _as_floats(name, targets)
        if name in _OF_PROBABILITIES:
            outputs = _probabilities(name, outputs, loss_fn())
        return metric(outputs.numpy(), Labels(targets.numpy()))

    return NetMetric(score, metric.maximize)


def _as_floats(name: str, values: Any) -> Tensor:
    are_numbers = isinstance(values, list | tuple) and all(
        isinstance(value, int | float | np.number) for value in values
    )
    if not (are_numbers or isinstance(values, Tensor | np.ndarray)):
        raise GradwoodError(
            f"The metric {name!r} needs one tensor of outputs and one of targets. "
            "For nested ones, give add_metric a function."
        )
    return torch.as_tensor(values).float()


def _probabilities(name: str, outputs: Tensor, loss_fn: Any) -> Tensor:
    loss_fn = loss_fn.func if isinstance(loss_fn, partial) else loss_fn
    for kind, function, link in _LINKS:
        if isinstance(loss_fn, kind) or loss_fn is function:
            outputs = link(outputs)
            is_pair = name != "mlogloss" and outputs.shape[1:] == (2,) and link is not torch.sigmoid
            return outputs[:, 1] if is_pair else outputs
    if ((outputs < 0) | (outputs > 1)).any():
        raise GradwoodError(
            f"The metric {name!r} takes probabilities, and some outputs lie outside 0 to 1. If "
            "they are logits, give set_loss BCEWithLogitsLoss or CrossEntropyLoss itself, or give "
            "add_metric a function that applies sigmoid or softmax."
        )
    return outputs
