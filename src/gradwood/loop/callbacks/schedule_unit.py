"""Inferring whether a PyTorch scheduler was built to count epochs or updates.

Without evidence for updates it counts epochs, as PyTorch's own examples do.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any

from gradwood.loop.torch_internals import CHAINED_SCHEDULERS

_SPANS = re.compile(r"T_max|T_0|step_size|_?milestones|(total|max|warm_?up|num)\w*_(steps|iters)")
_UPDATE_WORDS = re.compile(r"step|iter|update|batch|^it$")
_MAX_EPOCHS = 1000  # a longer span than this, and than the run, is not in epochs
_MAX_WARM_UP_EPOCHS = 5  # also the default of LinearLR and ConstantLR


@dataclass(frozen=True)
class RunLength:
    """`batches` and `updates` are those of one epoch, and 0 if unknown."""

    epochs: int
    batches: int
    updates: int

    @property
    def total(self) -> int:
        return self.epochs * self.updates


def counts_updates(scheduler: Any, run: RunLength) -> bool:
    spans = [span for span in _spans(scheduler) if span > run.epochs + 1]
    if any(_is_in_updates(span, run) for span in spans):
        return True
    return any(_part_counts_updates(part, run) for part in _parts(scheduler))


def _parts(scheduler: Any) -> Iterator[Any]:
    """Yield a scheduler, and those in it if it is a SequentialLR or a ChainedScheduler."""
    yield scheduler
    for inner in getattr(scheduler, CHAINED_SCHEDULERS, ()):
        yield from _parts(inner)


def _spans(scheduler: Any) -> list[float]:
    """Return the numbers of steps after which something happens, such as the schedule's end."""
    spans = []
    for name, value in getattr(scheduler, "__dict__", {}).items():
        if _SPANS.fullmatch(name):
            values = value if isinstance(value, list | tuple | dict) else [value]
            spans += [float(span) for span in values if isinstance(span, Real)]
    inner = [_spans(part) for part in getattr(scheduler, CHAINED_SCHEDULERS, ())]
    if spans and inner:  # the last of a sequence starts at the last milestone
        spans += [max(spans) + span for span in inner[-1]]
    return spans + [span for part in inner for span in part]


def _is_in_updates(span: float, run: RunLength) -> bool:
    totals = (run.total, run.epochs * run.batches)
    if span >= _MAX_EPOCHS or any(abs(span - total) <= total / 10 for total in totals):
        return True
    # Such as `2 * len(loader)`. Round numbers of epochs are multiples of 300's factors by chance.
    return span < run.total and span % run.updates == 0 and 300 % run.updates > 0


def _part_counts_updates(part: Any, run: RunLength) -> bool:
    kinds = {kind.__name__ for kind in type(part).__mro__}
    if "OneCycleLR" in kinds:  # unless its length is nearer to the number of epochs
        length = part.total_steps
        nearer = length <= run.epochs + 1 or length**2 < run.epochs * run.total
        return length < run.epochs or not nearer
    if "CyclicLR" in kinds:
        return True
    if "LambdaLR" in kinds:
        return any(_factor_counts_updates(factor, run) for factor in part.lr_lambdas)
    rises = "ConstantLR" in kinds or ("LinearLR" in kinds and part.start_factor < part.end_factor)
    warm_up = part.total_iters if rises else getattr(part, "warmup_steps", 0)
    return isinstance(warm_up, Real) and float(warm_up) > max(run.epochs, _MAX_WARM_UP_EPOCHS)


def _factor_counts_updates(factor: Callable[[int], float], run: RunLength) -> bool:
    """Judge a LambdaLR's function by its shape, and by the name of its argument."""

    def peak(end: int) -> float:
        return max(factor(end * part // 20) for part in range(21))

    def ends_at(end: int) -> bool:
        return factor(end) <= peak(end) / 100 and factor(end // 2) > peak(end) / 5

    try:
        name = next(iter(inspect.signature(factor).parameters))
        if ends_at(run.epochs):
            return False
        if run.total and ends_at(run.total):
            return True
        if "epoch" in name:
            return False
        late = max(run.epochs, _MAX_WARM_UP_EPOCHS)
        if factor(0) == 0 or factor(0) < factor(late) < factor(late + 1):  # a warm-up
            return True
        return bool(_UPDATE_WORDS.search(name)) and factor(run.total // 2) > peak(run.total) / 100
    except (ArithmeticError, LookupError, StopIteration, TypeError, ValueError):
        return False  # it has no rate that far on
