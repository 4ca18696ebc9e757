"""The tracer's slow path: attributing a result's NaN or Inf to its origin."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradwood.debug.pytorch.hints import BAD_DATA, STALE_GRADIENT, hint_for, is_singular
from gradwood.debug.pytorch.numpy_errors import NumpyErrors
from gradwood.debug.pytorch.operators import Operator
from gradwood.debug.pytorch.origins import BadInput, Cause, Origin, Taint, TaintMap
from gradwood.debug.pytorch.propagation import BadResult, OpCall, inherit
from gradwood.debug.pytorch.sinks import Sinks
from gradwood.debug.pytorch.sites import Locator, Site
from gradwood.debug.record.blame import Blame
from gradwood.debug.record.entries import IntermediateValue
from gradwood.debug.record.recorder import BlameRecorder
from gradwood.debug.record.scan import (
    NAN,
    POSITIVE_INF,
    bad_examples,
    count_examples,
    leaves_of,
    scan_number,
    tensors_in,
)


class Attributor:
    """Writes origins into the taint map."""

    def __init__(
        self, trace: BlameRecorder, taints: TaintMap, sinks: Sinks, locator: Locator
    ) -> None:
        self._trace, self._taints, self._sinks, self._locator = trace, taints, sinks, locator
        self.numpy_errors = NumpyErrors(lambda: trace._iteration)
        self.latest: Origin | None = None  # of the last non-finite result that was not a mask
        self.read_out: tuple[int, Origin] | None = None  # the last non-finite `.item()`

    def start(
        self, tensor: Tensor, kind: Cause, operator: Operator, site: Site, hint: str | None = None
    ) -> None:
        """Record an origin that no input explains."""
        self._taints.record(tensor, Taint((Origin(kind, self._birth(operator, site, hint=hint)),)))

    def explain(self, call: OpCall, output: Tensor, flags: int) -> None:
        """Record where the non-finite elements of a result came from."""
        operator, args, kwargs, site, before = call
        named = (*enumerate(args), *kwargs.items())
        read = leaves_of([value for key, value in named if key not in operator.unread])
        sources = {}
        for value in read:
            source = before[id(value)] if id(value) in before else self._source(value, operator)
            if source is not None:
                sources[id(value)] = source
        # A derivative writes the constant NaN where it is undefined; an optimizer's constants are
        # its rates. Neither is data or a mask.
        undefined = site.phase == "backward" and not operator.computes and flags & NAN
        if undefined or (site.phase == "optimizer" and operator.computes):
            for value in read:
                source = sources.get(id(value)) if isinstance(value, float) else None
                if source is not None and source.taint.origins[0].birth is None:
                    del sources[id(value)]

        def birth(kind: Cause) -> Blame:
            if kind is Cause.MASK:  # routine, so it must be cheap
                return self._birth(operator, site)
            step = self._trace.step_count - 1
            inputs = []
            for position, tensor in enumerate(tensors_in(read)):
                source = before.get(id(tensor))
                if source is not None or id(tensor) not in before:  # else it has been overwritten
                    value = tensor if source is None else source.value
                    inputs.append(IntermediateValue.from_tensor(step, f"input {position}", value))
            masked = any(s.leading()[1].kind is Cause.MASK for s in sources.values())
            accumulates = (site.forward_operation or "").endswith("AccumulateGrad")
            hint: str | None = STALE_GRADIENT if accumulates else BAD_DATA
            if kind is Cause.FAULT:
                hint = hint_for(operator.base, site, args, inputs, output, masked)
            entry = entry_for(step, operator.name, output, site)
            suspects = [source.value for source in sources.values() if kind is Cause.DATA]
            examples = self._examples([*suspects, output], site)
            blame = self._birth(operator, site, inputs=tuple(inputs), output=entry, hint=hint)
            blame = replace(blame, examples=examples)
            if kind is Cause.DATA and not accumulates:
                return self.numpy_errors.explain(blame, any(each.has_nan for each in inputs))
            return blame

        scaled = self._sinks.scaling and (site.phase == "backward" or site.in_scaler)
        scaled = scaled and (bool(sources) or not is_singular(operator.base, args))
        event = BadResult(operator, args, kwargs, site, output, flags, sources, birth, scaled)
        taint = inherit(event)
        self._taints.record(output, taint)
        origin = max(taint.origins, key=Origin.rank)
        tensors = tensors_in(read)
        if site.phase == "forward" and torch.is_grad_enabled():
            origin.in_graph |= any(tensor.requires_grad for tensor in tensors)
        if output.numel() == 1 and not operator.base.endswith(("min", "max")):
            origin.summed |= operator.computes and any(tensor.numel() > 1 for tensor in tensors)
        if origin.kind is not Cause.MASK:
            self.latest = origin
        if origin.kind is not Cause.MASK or site.phase == "backward":
            self._sinks.note_nonfinite()

    def _examples(self, tensors: list[Tensor], site: Site) -> tuple[int, ...]:
        batch = self._trace._batch
        count = count_examples(batch[1]) if batch else self._locator.batch_size
        if not count or site.phase == "optimizer":
            return ()
        data = (tensor for tensor in tensors if not isinstance(tensor, torch.nn.Parameter))
        found = (bad_examples(tensor, count, site.phase == "forward") for tensor in data)
        return next(filter(None, found), ())

    def _source(self, value: Any, operator: Operator) -> BadInput | None:
        """What is known of a non-finite argument, be it a tensor or a Python number."""
        if isinstance(value, float) and (flags := scan_number(value)):
            # Newer PyTorch gives `x[i] = inf` as a fill, just as it does the start of a minimum.
            unless = Cause.DATA if flags == POSITIVE_INF and operator.assigns else None
            origin = Origin(Cause.DATA if flags == NAN else Cause.MASK, unless=unless)
            source = BadInput(torch.scalar_tensor(value), flags, Taint((origin,)))
        elif isinstance(value, Tensor) and (known := self._taints.source(value, operator.assigns)):
            source = known
        else:
            return None
        # A number that left through .item() comes back as a constant.
        is_number = source.value.numel() == 1 and source.taint.origins[0].birth is None
        if is_number and self.read_out is not None:
            flags, origin = self.read_out
            writes_mask = operator.constant or operator.assigns or operator.rearranges
            follows = source.flags == NAN or not (writes_mask or flags == NAN)
            if follows and origin.kind is not Cause.MASK:
                return source._replace(taint=Taint((origin,)))
        return source

    def _birth(self, operator: Operator, site: Site, **details: Any) -> Blame:
        operation = operator.name
        if site.forward_operation is not None:
            operation = f"the gradient of {site.forward_operation}"
        iteration = self._trace._iteration
        if site.phase == "optimizer" and self._trace._batch is None:
            iteration = max(iteration - 1, 0)  # its backward pass has been counted
        return Blame(
            phase=site.phase,
            operation=operation,
            filename=site.filename,
            lineno=site.lineno,
            reached="",
            module=site.module,
            iteration=iteration,
            library_filename=site.library[0] if site.library else None,
            library_lineno=site.library[1] if site.library else None,
            step=self._trace.step_count - 1 if operator.is_step else None,
            steps=self._trace._recent_steps() if operator.is_step else (),
            **details,
        )


def entry_for(step: int, operation: str, tensor: Tensor, site: Site) -> IntermediateValue:
    where = {key: getattr(site, key) for key in ("phase", "module", "filename", "lineno")}
    return IntermediateValue.from_tensor(step, operation, tensor, **where)
