"""The dispatch mode that shows every PyTorch operation to a trace."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gradwood.debug.blame import Blame
from gradwood.debug.entries import IntermediateValue
from gradwood.debug.hints import BAD_DATA, UNINITIALISED, hint_for
from gradwood.debug.hooks import hooks
from gradwood.debug.inheritance import Event, inherit
from gradwood.debug.operators import Operator, describe
from gradwood.debug.origins import Kind, Ledger, Marks, Origin, Source
from gradwood.debug.recorder import Hit
from gradwood.debug.scan import (
    NAN,
    PLAIN,
    is_plainly_finite,
    leaves_of,
    scan,
    scan_number,
    shape_of,
    storage_of,
    unobserved,
)
from gradwood.debug.sinks import Sinks
from gradwood.debug.sites import Locator, Site
from gradwood.debug.tracing import Trace

_current_node = torch._C._current_autograd_node
_AccumulateGrad = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
_hidden = torch._C._DisableTorchDispatch
_other_modes = torch._C._len_torch_dispatch_stack
_operators: dict[int, Operator] = {}


class Tracer(TorchDispatchMode):
    """Scans what each operation wrote, and looks further only when that is not finite."""

    supports_higher_order_operators = True

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.paused = False
        self._latest: Origin | None = None  # of the last non-finite result that was no mask
        self._trace = trace
        self._ledger = Ledger()
        self._locator = Locator()
        self._sinks = Sinks(self._ledger, self._locator, trace._report)
        self._read_out: tuple[int, Origin] | None = None  # the last non-finite `.item()`

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it is off for the whole trace, so PyTorch's guard would only cost time

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._locator.start()
        try:
            with hooks.installed(), self:
                yield
        finally:
            self._locator.stop()

    def check(self, value: Any) -> bool:
        """Treat tensors as losses. Returns False if `value` is something else."""
        tensors = leaves_of(value)
        if isinstance(value, float) and self._read_out and scan_number(value):
            self._sinks.check(self._read_out[1], None)
            return True
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            return False
        with unobserved():
            for tensor in tensors:
                self._sinks.check(self._sinks.origin_of(tensor), tensor)
        return True

    def outstanding(self) -> Blame | None:
        with unobserved():
            return self._sinks.outstanding()

    def latest_birth(self, reached: str) -> Blame | None:
        if self._latest is None or self._latest.birth is None:
            return None
        phase = "input" if self._latest.kind is Kind.DATA else self._latest.birth.phase
        return replace(self._latest.birth, phase=phase, reached=reached)

    def before_backward(self, roots: Sequence[Any], seeds: Sequence[Any]) -> None:
        with unobserved():
            self._sinks.before_backward(roots, seeds)
        self._read_out = None

    def after_backward(self, results: Sequence[Any] | None) -> None:
        with unobserved():
            self._sinks.after_backward(results)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        operator = _operators.get(id(func))  # hashing an operator would run Python code
        if operator is None:
            operator = _operators[id(func)] = describe(func)
        node: Any = _current_node()
        if type(node) is _AccumulateGrad:
            self._sinks.learn(node.variable)
        trace, locator = self._trace, self._locator
        if not operator.is_step:
            if locator.has_new_nodes():
                locator.locate(operator.name, node)
            result = operator.run(*args, **kwargs)
            if (operator.carries or self._sinks.pending) and trace._blame is None:
                with _hidden():  # from the traces around this one
                    self._observe_silent(operator, args, kwargs, node, result)
            return result

        step = trace._next_step()
        written: Sequence[Any] = ()
        before: dict[int, Source | None] = {}
        if operator.written:
            written = [args[i] if i < len(args) else kwargs.get(key) for i, key in operator.written]
            writes_view = isinstance(written[0], Tensor) and written[0]._is_view()
            site = locator.locate(operator.name, node, writes_view)
            if trace._blame is None:
                before = self._scan_before(operator, written, site)
        else:
            site = locator.locate(operator.name, node)
        result = operator.run(*args, **kwargs)
        # Nearly every operation ends here: one finite result, and nobody watching.
        watched = trace._breakpoints or self._sinks.pending or site.in_scaler or _other_modes()
        routine = operator.simple and not watched and type(result) in PLAIN
        if routine and (
            ((operator.copies or operator.scales) and self._needs_no_scan(operator, args, before))
            or is_plainly_finite(result)
        ):
            trace._recent.append((step, operator.name, shape_of(result), site[0], site[1]))
            return result
        with _hidden():
            self._observe(step, operator, args, kwargs, site, result, written, before)
        return result

    def _needs_no_scan(
        self, operator: Operator, args: Any, before: dict[int, Source | None]
    ) -> bool:
        if operator.copies:  # of bad data, a copy is as good as the original to whatever uses it
            return not self._ledger.knows(args[0])
        is_decay = type(args[1]) is float and abs(args[1]) <= 1  # as in an optimizer
        return is_decay and not any(before.values())

    def _observe_silent(
        self, operator: Operator, args: Any, kwargs: dict[str, Any], node: Any, result: Any
    ) -> None:
        """A view, an allocation or a read-out is no step, but origins may pass through it."""
        sinks = self._sinks
        if operator.allocates and result.is_floating_point():
            site = self._locator.locate(operator.name, node)
            birth = self._birth(operator, site, hint=UNINITIALISED)
            self._ledger.record(result, Marks((Origin(Kind.UNINITIALISED, birth),)))
        elif type(result) is float and (flags := scan_number(result)):
            origin = sinks.origin_of(args[0])
            self._read_out = None if origin is None else (flags, origin)
            sinks.examined = True
        elif operator.base == "detach" and not sinks.examined:
            sinks.examined = bool(scan(result))  # on its way to NumPy or a list
        elif _is_copy(operator, args, result) and (flags := scan(result)):
            site = self._locator.locate(operator.name, node)
            self._explain(operator, args, kwargs, site, result, flags, {})
        elif operator.base == "lift_fresh" and node is not None and scan(result) & NAN:
            # A backward function that works outside PyTorch is handing in its result.
            birth = self._birth(operator, self._locator.locate(operator.name, node))
            self._ledger.record(result, Marks((Origin(Kind.FAULT, birth),)))
            sinks.note_trouble()

    def _scan_before(
        self, operator: Operator, written: Sequence[Any], site: Site
    ) -> dict[int, Source | None]:
        """What is about to be overwritten, and a copy of it if it is not finite."""
        before: dict[int, Source | None] = {}
        # An optimizer rewrites the same tensors many times, and nothing outside PyTorch does.
        remember = site.phase == "optimizer"
        for (position, name), argument in zip(operator.written, written, strict=True):
            read = position not in operator.unread and name not in operator.unread
            for tensor in _tensors(argument):
                before[id(tensor)] = None
                if read and not (remember and self._ledger.is_sound(tensor)):
                    with _hidden():
                        if source := self._ledger.source(tensor):
                            before[id(tensor)] = source._replace(value=source.value.clone())
                        elif remember:
                            self._ledger.note_sound(tensor)
        return before

    def _observe(
        self,
        step: int,
        operator: Operator,
        args: Any,
        kwargs: dict[str, Any],
        site: Site,
        result: Any,
        written: Sequence[Any],
        before: dict[int, Source | None],
    ) -> None:
        trace, sinks = self._trace, self._sinks
        outputs = list({id(t): t for t in _tensors((result, written))}.values())
        if not outputs:
            return
        trace._recent.append((step, operator.name, shape_of(outputs[0]), site[0], site[1]))
        if site.in_scaler and operator.base == "mul":
            sinks.scaling = True

        finite, spoiled = True, []
        for output in outputs:
            flags = 0 if operator.always_finite else scan(output)
            finite = finite and not flags
            if trace._blame is not None:
                continue
            if flags:
                own = _own_arguments(args, result, output) if operator.listwise else args
                self._explain(operator, own, kwargs, site, output, flags, before)
                if id(output) in before:
                    spoiled.append(output)
            elif operator.unread and id(output) in before:
                self._ledger.clear(output)
        if sinks.pending and finite and not sinks.examined:
            sinks.examined = self._reads_nonfinite(operator, args, before)

        if trace._breakpoints and trace._wants(step, operator.name, finite):
            inputs = tuple(_tensors((args, list(kwargs.values()))))
            hits = [Hit(_entry(step, operator.name, t, site), inputs, t) for t in outputs]
            try:
                trace._offer(hits)
            except TypeError as error:  # under `a + b`, PyTorch would say "unsupported operand"
                raise RuntimeError(f"A breakpoint's function raised {error!r}") from error
        for output in spoiled:
            sinks.wrote(output, site)
        if operator.base == "_amp_foreach_non_finite_check_and_unscale":
            sinks.unscaled()
        elif operator.base == "_amp_update_scale":
            sinks.scale_updated(args[0].item(), bool(args[2].item()))

    def _reads_nonfinite(
        self, operator: Operator, args: Any, before: dict[int, Source | None]
    ) -> bool:
        read = [arg for position, arg in enumerate(args) if position not in operator.unread]
        return any(before[id(t)] if id(t) in before else scan(t) for t in _tensors(read))

    def _explain(
        self,
        operator: Operator,
        args: Any,
        kwargs: dict[str, Any],
        site: Site,
        output: Tensor,
        flags: int,
        before: dict[int, Source | None],
    ) -> None:
        """Record where the non-finite elements of a result came from."""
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
                if source is not None and source.marks.origins[0].birth is None:
                    del sources[id(value)]

        def birth(kind: Kind) -> Blame:
            if kind is Kind.MASK:  # routine, so it must be cheap
                return self._birth(operator, site)
            step = self._trace.step_count - 1
            inputs = []
            for position, tensor in enumerate(_tensors(read)):
                source = before.get(id(tensor))
                if source is not None or id(tensor) not in before:  # else it has been overwritten
                    value = tensor if source is None else source.value
                    inputs.append(IntermediateValue.from_tensor(step, f"input {position}", value))
            masked = any(s.leading()[1].kind is Kind.MASK for s in sources.values())
            hint = BAD_DATA
            if kind is Kind.FAULT:
                hint = hint_for(operator.base, site, args, inputs, output, masked) or ""
            entry = _entry(step, operator.name, output, site)
            return self._birth(
                operator, site, inputs=tuple(inputs), output=entry, hint=hint or None
            )

        scaled = self._sinks.scaling and (site.phase == "backward" or site.in_scaler)
        event = Event(operator, args, kwargs, site, output, flags, sources, birth, scaled)
        marks = inherit(event)
        self._ledger.record(output, marks)
        origin = max(marks.origins, key=Origin.rank)
        if origin.kind is not Kind.MASK:
            self._latest = origin
        if origin.kind is not Kind.MASK or site.phase == "backward":
            self._sinks.note_trouble()

    def _source(self, value: Any, operator: Operator) -> Source | None:
        """What is known of a non-finite argument, be it a tensor or a Python number."""
        if isinstance(value, float) and (flags := scan_number(value)):
            origin = Origin(Kind.DATA if flags == NAN else Kind.MASK)
            source = Source(torch.scalar_tensor(value), flags, Marks((origin,)))
        elif isinstance(value, Tensor) and (found := self._ledger.source(value, operator.assigns)):
            source = found
        else:
            return None
        # A number that left through .item() comes back as a constant.
        is_number = source.value.numel() == 1 and source.marks.origins[0].birth is None
        if is_number and self._read_out is not None:
            flags, origin = self._read_out
            writes_mask = operator.constant or operator.assigns or operator.rearranges
            follows = source.flags == NAN or not (writes_mask or flags == NAN)
            if follows and origin.kind is not Kind.MASK:
                return source._replace(marks=Marks((origin,)))
        return source

    def _birth(self, operator: Operator, site: Site, **details: Any) -> Blame:
        operation = operator.name
        if site.forward_operation is not None:
            operation = f"the gradient of {site.forward_operation}"
        return Blame(
            phase=site.phase,
            operation=operation,
            filename=site.filename,
            lineno=site.lineno,
            reached="",
            module=site.module,
            step=self._trace.step_count - 1 if operator.is_step else None,
            steps=self._trace._recent_steps() if operator.is_step else (),
            **details,
        )


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor)]


def _entry(step: int, operation: str, tensor: Tensor, site: Site) -> IntermediateValue:
    where = {key: getattr(site, key) for key in ("phase", "module", "filename", "lineno")}
    return IntermediateValue.from_tensor(step, operation, tensor, **where)


def _is_copy(operator: Operator, args: Any, result: Any) -> bool:
    """Under inference_mode, `reshape` and `to` arrive whole, and may or may not have copied."""
    return operator.may_copy and storage_of(result) is not storage_of(args[0])


def _own_arguments(args: Any, result: Any, output: Tensor) -> Any:
    """Of a foreach or fused operation's lists, the items that belong with this output."""
    for group in (result, *args):
        for index, item in enumerate(group if isinstance(group, list | tuple) else ()):
            if item is output:
                return [
                    arg[index] if isinstance(arg, list | tuple) and len(arg) == len(group) else arg
                    for arg in args
                ]
    return args
