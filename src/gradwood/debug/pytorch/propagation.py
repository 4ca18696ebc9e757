"""The rule that gives an operation's non-finite result its origins."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwood.debug.pytorch.operators import Operator
from gradwood.debug.pytorch.origins import MAX_ORIGINS, BadInput, Cause, Origin, Taint
from gradwood.debug.pytorch.sites import Site
from gradwood.debug.record.blame import Blame
from gradwood.debug.record.scan import NAN, NEGATIVE_INF, POSITIVE_INF, floats

_MASK_USERS = ("softmax", "attention", "logsumexp", "logaddexp", "logcumsumexp", "transformer")


#: By id, the tensors that an operation overwrites, each with its old values if they were bad.
Overwritten = dict[int, BadInput | None]


class OpCall(NamedTuple):
    """One call of an operator, on the tracer's slow path."""

    operator: Operator
    args: Any
    kwargs: dict[str, Any]
    site: Site
    before: Overwritten


@dataclass
class BadResult:
    """One non-finite result of one operation."""

    operator: Operator
    args: Sequence[Any]
    kwargs: dict[str, Any]
    site: Site
    output: Tensor
    flags: int
    sources: dict[int, BadInput]  # by the id of the argument
    birth: Callable[[Cause], Blame]
    scaled: bool

    def new(self, kind: Cause, unless: Cause | None = None) -> Origin:
        return Origin(kind, self.birth(unless or kind), unless, self.scaled)

    def uses_masks(self) -> bool:
        name = self.site.forward_operation or self.operator.name
        return any(word in name for word in _MASK_USERS)


def inherit(event: BadResult) -> Taint:
    if not event.sources:
        if _logs_mask(event):  # a way to write a mask, and also a common bug
            return Taint((event.new(Cause.MASK, unless=Cause.FAULT),))
        return Taint((event.new(Cause.FAULT),))
    event.sources = {key: _with_births(event, source) for key, source in event.sources.items()}
    sources = event.sources.values()
    origins = sorted({o for source in sources for o in source.taint.origins}, key=Origin.rank)
    flags_in = functools.reduce(int.__or__, (source.flags for source in sources))
    if origins[-1].kind is Cause.MASK and not event.flags & (NAN | ~flags_in):
        mask = origins[-1]
        if mask.unless is not None and event.uses_masks():
            mask = event.new(Cause.MASK)
        return Taint((mask,))

    taint = _by_element(event, origins, flags_in) if len(origins) < MAX_ORIGINS else None
    if taint is not None:
        return taint
    _, origin = max((s.leading() for s in sources), key=lambda pair: (pair[0], pair[1].rank()))
    if origin.kind is Cause.MASK and (event.flags & NAN or not event.operator.changes_sign):
        origin = _mask_to_fault(event, origin)
    return Taint((origin,))


def _logs_mask(event: BadResult) -> bool:
    if event.operator.name != "aten.log" or event.flags != NEGATIVE_INF:
        return False
    x = event.args[0]
    return floats(event.output) is event.output and not (x.requires_grad or (x * (x - 1)).any())


def _with_births(event: BadResult, source: BadInput) -> BadInput:
    """Assign a line to external values: to masks at once, and to data when it is computed with."""

    def place(origin: Origin) -> Origin:
        is_mask = origin.kind is Cause.MASK and origin.unless is None
        if origin.birth is None and (is_mask or event.operator.computes):
            return event.new(origin.kind, origin.unless)
        return origin

    origins = tuple(map(place, source.taint.origins))
    return source._replace(taint=Taint(origins, source.taint.positions))


def _mask_to_fault(event: BadResult, mask: Origin) -> Origin:
    """Blame the operation that turned a mask into NaN, unless it was never a mask."""
    if mask.unless is None or event.uses_masks():
        return event.new(Cause.FAULT)
    if mask.unless is Cause.DATA and event.operator.pointwise:  # 0 * Inf, or Inf - Inf
        return event.new(Cause.FAULT)
    return Origin(mask.unless, mask.birth)


def _by_element(event: BadResult, origins: list[Origin], flags_in: int) -> Taint | None:
    """Track origins per element, so that dropping an element also drops its origin.

    Each input becomes labels: 0 where finite, and otherwise higher for a higher rank.
    """
    output, count = event.output, len(origins)
    if floats(output) is not output or output.element_size() == 1:
        return None
    labels = _carry(event, lambda source: _labels(source, origins))
    if labels is None or labels.shape != output.shape:
        return None

    bad = ~output.isfinite()
    positions = ((labels - 1) % count).byte()
    origins = list(origins)
    if event.operator.computes:
        corrupted = output.isnan()
        if not (flags_in & POSITIVE_INF or event.operator.changes_sign):
            corrupted |= output.isposinf()
        for position, origin in enumerate(origins[:count]):
            chosen = corrupted & (labels == position + 1)
            if origin.kind is Cause.MASK and chosen.any():
                positions[chosen] = len(origins)
                origins.append(_mask_to_fault(event, origin))
    fresh = bad & (labels == 0)
    if fresh.any():
        positions[fresh] = len(origins)
        origins.append(event.new(Cause.FAULT))
    return Taint(tuple(origins), positions).among(bad)


def _labels(source: BadInput, origins: list[Origin]) -> Tensor:
    value, taint = source.value, source.taint
    low = [origins.index(origin) + 1 for origin in taint.origins]
    high = [
        label if origin.kind is Cause.MASK else label + len(origins)
        for label, origin in zip(low, taint.origins, strict=True)
    ]
    table = value.new_tensor([low, high], dtype=torch.float32)
    chosen = table[:, 0] if taint.positions is None else table[:, taint.positions.long()]
    return torch.where(value.isneginf(), chosen[0], chosen[1]) * ~value.isfinite()


def _carry(event: BadResult, label: Callable[[BadInput], Tensor]) -> Tensor | None:
    """Take the labels where the operation took the values, or return None if that is unknown."""
    operator, args, output = event.operator, event.args, event.output
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if operator.listwise or any(t.layout is not torch.strided or t.is_complex() for t in tensors):
        return None
    if operator.pointwise:
        parts = [label(source).to(output.device) for source in event.sources.values()]
        return functools.reduce(torch.maximum, parts, torch.zeros_like(output, dtype=torch.float32))
    if operator.base in ("sum", "mean") and len(args) > 1 and args[1]:
        keepdim = len(args) > 2 and args[2]
        return label(event.sources[id(args[0])]).amax(args[1], keepdim)
    accumulates = "index_put" in operator.base and len(args) > 3 and args[3]
    if not operator.rearranges or accumulates or "out" in event.kwargs:
        return None

    def relabel(arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [relabel(item) for item in arg]
        if id(arg) in event.sources:
            labels = label(event.sources[id(arg)])
            return labels if isinstance(arg, Tensor) else labels.item()
        is_value = isinstance(arg, Tensor) and arg.is_floating_point()
        return torch.zeros_like(arg, dtype=torch.float32) if is_value else arg

    try:
        return operator.run(*relabel(args), **event.kwargs)
    except RuntimeError:  # it insists on some argument's type
        return None
