"""The dispatch mode that shows every PyTorch operation to a trace."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from gradwood.debug import torch_internals as internals
from gradwood.debug.pytorch.attribution import Attributor, entry_for
from gradwood.debug.pytorch.guards import Guards
from gradwood.debug.pytorch.hints import UNINITIALISED
from gradwood.debug.pytorch.operators import Operator, describe
from gradwood.debug.pytorch.origins import Cause, TaintMap
from gradwood.debug.pytorch.propagation import OpCall, Overwritten
from gradwood.debug.pytorch.sinks import Sinks
from gradwood.debug.pytorch.sites import Locator, Site
from gradwood.debug.record.blame import Blame
from gradwood.debug.record.exceptions import is_symptom
from gradwood.debug.record.recorder import BlameRecorder, Hit
from gradwood.debug.record.scan import (
    NAN,
    PLAIN,
    has_finite_sum,
    leaves_of,
    scan,
    scan_number,
    shape_of,
    storage_of,
    tensors_in,
    unobserved,
)
from gradwood.debug.torch_internals import count_dispatch_modes, current_node, no_dispatch

_operators: dict[int, Operator] = {}


class Tracer(internals.DispatchMode):
    """Scans what each operation wrote, and looks further only when that is not finite."""

    supports_higher_order_operators = True

    def __init__(self, trace: BlameRecorder) -> None:
        super().__init__()
        self.paused = False
        self.saw_compile = False  # the program asked for torch.compile, which a trace turns off
        self.trace = trace
        self._taints = TaintMap()
        self._locator = Locator()
        self._sinks = Sinks(self._taints, self._locator, trace._report)
        self._attributor = Attributor(trace, self._taints, self._sinks, self._locator)
        self.guards = Guards(self._sinks, self._attributor)
        self._just_finite: weakref.ref[Tensor] | None = None  # the very last operation's result

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it is off for the whole trace, so PyTorch's guard would only cost time

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._locator.start()
        try:
            with self, self._attributor.numpy_errors.watching():
                yield
        finally:
            self._locator.stop()

    def check(self, value: Any) -> bool:
        """Treat tensors as losses. Returns False if `value` is something else."""
        tensors = leaves_of(value)
        if isinstance(value, float) and self._attributor.read_out and scan_number(value):
            self._sinks.check(self._attributor.read_out[1], None)
            return True
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            return False
        with unobserved():
            for tensor in tensors:
                self._sinks.check(self._sinks.origin_of(tensor), tensor)
        return True

    def outstanding(self, error: BaseException | None = None) -> Blame | None:
        """The blame if the run ended now, with this error or with none."""
        with unobserved():
            blame = self._sinks.outstanding() or self.guards.cause_of(error)
            behind = error and (error.__cause__ or error.__context__)  # its handler raised anew
            return blame or (self.guards.cause_of(behind) if behind else None)

    def before_backward(self, roots: Sequence[Any], seeds: Sequence[Any]) -> None:
        with unobserved():
            self._sinks.before_backward(roots, seeds)
        self._attributor.read_out = None
        self.guards.before_backward()

    def read_out(self, tensor: Tensor) -> None:
        """The tensor's values leave for NumPy or a list, which no dispatch mode sees."""
        with unobserved():
            self.guards.observe([tensor], "read")

    def after_backward(self, results: Sequence[Any] | None) -> None:
        with unobserved():
            self._sinks.after_backward(results)
        # Gradients that are themselves differentiable, as for a penalty, are part of a loss.
        if not any(result is not None and result.requires_grad for result in results or ()):
            self.trace._backward_passes += 1

    def clipping(self, parameters: Sequence[Tensor], max_norm: float, norm: Tensor) -> None:
        with unobserved():
            self._sinks.clipped(parameters, norm)

    def stepped(self, optimizer: Any) -> None:
        with unobserved():
            self._sinks.stepped(optimizer)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        operator = _operators.get(id(func))  # hashing an operator would run Python code
        if operator is None:
            operator = _operators[id(func)] = describe(func)
        node: Any = current_node()
        if type(node) is internals.AccumulateGrad:
            self._sinks.add_leaf(node.variable)
        trace, locator = self.trace, self._locator
        just_finite, self._just_finite = self._just_finite, None
        if not operator.is_step:
            if locator.has_new_nodes():
                locator.locate(operator.name, node)
            result = operator.run(*args, **kwargs)
            if (operator.carries or self._sinks.pending) and trace._blame is None:
                with no_dispatch():  # from the traces around this one
                    self._observe_silent(operator, args, kwargs, node, result)
            return result

        step = trace._next_step()
        written: Sequence[Any] = ()
        before: Overwritten = {}
        if operator.written:
            written = [args[i] if i < len(args) else kwargs.get(key) for i, key in operator.written]
            writes_view = isinstance(written[0], Tensor) and internals.is_view(written[0])
            site = locator.locate(operator.name, node, writes_view)
            if just_finite and operator.simple and just_finite() is written[0]:
                before = {id(written[0]): None}
            elif trace._blame is None:
                before = self._scan_before(operator, written, site)
        else:
            site = locator.locate(operator.name, node)
        try:
            result = operator.run(*args, **kwargs)
        except Exception as error:
            if trace._blame is None and is_symptom(error):
                with no_dispatch():
                    self.guards.observe(tensors_in(args), "isinf")
            raise
        # Nearly every operation ends here: one finite result, and nobody watching.
        watched = trace._breakpoints or self._sinks.pending or site.in_scaler
        is_plain = operator.simple and type(result) in PLAIN
        if is_plain and not (watched or self.guards.open_check or count_dispatch_modes()):
            may_skip = operator.copies or operator.scales
            skipped = may_skip and self._needs_no_scan(operator, args, before)
            if skipped or has_finite_sum(result):
                self._just_finite = None if skipped else weakref.ref(result)
                trace._recent.append((step, operator.name, shape_of(result), site[0], site[1]))
                return result
        with no_dispatch():
            self._observe(step, OpCall(operator, args, kwargs, site, before), result, written)
        if operator.always_finite and type(result) in PLAIN:
            self._just_finite = weakref.ref(result)
        return result

    def _needs_no_scan(self, operator: Operator, args: Any, before: Overwritten) -> bool:
        if operator.copies:  # of bad data, a copy is as good as the original to whatever uses it
            return not self._taints.knows(args[0])
        is_decay = type(args[1]) is float and abs(args[1]) <= 1  # as in an optimizer
        return is_decay and not any(before.values())

    def _observe_silent(
        self, operator: Operator, args: Any, kwargs: dict[str, Any], node: Any, result: Any
    ) -> None:
        """A view, an allocation or an `.item()` is not a step, but origins may pass through it."""
        sinks = self._sinks
        if operator.allocates and result.is_floating_point():
            site = self._locator.locate(operator.name, node)
            self._attributor.start(result, Cause.UNINITIALISED, operator, site, UNINITIALISED)
        elif type(result) is float and (flags := scan_number(result)):
            origin = sinks.origin_of(args[0])
            self._attributor.read_out = None if origin is None else (flags, origin)
            sinks.examined = True
            self.guards.observe(args[:1], "read")
        elif operator.compares:
            self.guards.observe(tensors_in(args), operator.base)
            self.guards.branched()
        elif self.guards.open_check and type(result) in (bool, int, float):
            self.guards.branched()
        elif operator.base == "detach" and not sinks.examined:
            sinks.examined = bool(scan(result))  # on its way to NumPy or a list
        elif _is_copy(operator, args, result) and (flags := scan(result)):
            site = self._locator.locate(operator.name, node)
            self._attributor.explain(OpCall(operator, args, kwargs, site, {}), result, flags)
        elif operator.base == "lift_fresh" and node is not None and scan(result) & NAN:
            # A backward function that works outside PyTorch is handing in its result.
            site = self._locator.locate(operator.name, node)
            self._attributor.start(result, Cause.FAULT, operator, site)
            sinks.note_nonfinite()

    def _scan_before(self, operator: Operator, written: Sequence[Any], site: Site) -> Overwritten:
        """What is about to be overwritten, and a copy of it if it is not finite."""
        before: Overwritten = {}
        # An optimizer rewrites the same tensors many times, and nothing outside PyTorch does.
        remember = site.phase == "optimizer"
        for (position, name), argument in zip(operator.written, written, strict=True):
            read = position not in operator.unread and name not in operator.unread
            for tensor in tensors_in(argument):
                before[id(tensor)] = None
                if read and not (remember and self._taints.is_known_finite(tensor)):
                    with no_dispatch():
                        if source := self._taints.source(tensor):
                            before[id(tensor)] = source._replace(value=source.value.clone())
                        elif remember:
                            self._taints.mark_finite(tensor)
        return before

    def _observe(self, step: int, call: OpCall, result: Any, written: Sequence[Any]) -> None:
        operator, args, kwargs, site, before = call
        trace, sinks = self.trace, self._sinks
        outputs = list({id(t): t for t in tensors_in((result, written))}.values())
        if not outputs:
            return
        trace._recent.append((step, operator.name, shape_of(outputs[0]), site[0], site[1]))
        if site.in_scaler and operator.base == "mul":
            sinks.scaling = True

        finite, corrupted = True, []
        for output in outputs:
            flags = 0 if operator.always_finite else scan(output)
            finite = finite and not flags
            if trace._blame is not None:
                continue
            if flags:
                operands = _arguments_for(args, result, output) if operator.listwise else args
                self._attributor.explain(call._replace(args=operands), output, flags)
                if id(output) in before:
                    corrupted.append(output)
            elif operator.unread and id(output) in before:
                self._taints.clear(output)
        if sinks.pending and finite and not sinks.examined:
            sinks.examined = _reads_nonfinite(call)
        if finite and trace._blame is None and site.phase != "optimizer" and not site.in_scaler:
            self._notify_guards(call, outputs)

        if trace._breakpoints and trace._should_record(step, operator.name, finite):
            inputs = tuple(tensors_in((args, list(kwargs.values()))))
            hits = [Hit(entry_for(step, operator.name, t, site), inputs, t) for t in outputs]
            try:
                trace._record_hits(hits)
            except TypeError as error:  # under `a + b`, PyTorch would say "unsupported operand"
                raise RuntimeError(f"A breakpoint's function raised {error!r}") from error
        for output in corrupted:
            sinks.wrote(output, site)
        if operator.base == "_amp_foreach_non_finite_check_and_unscale":
            sinks.unscaled()
        elif operator.base == "_amp_update_scale":
            sinks.scale_updated(args[0].item(), bool(args[2].item()))

    def _notify_guards(self, call: OpCall, outputs: list[Tensor]) -> None:
        operator, args, _, site, _ = call
        if any(output.is_floating_point() or output.is_complex() for output in outputs):
            if self.guards.open_check and _reads_nonfinite(call):
                self.guards.repaired()
        elif 0 not in operator.unread and (site.phase == "forward" or operator.base == "isnan"):
            self.guards.observe(tensors_in(args), operator.base)  # anomaly mode asks isnan


def _reads_nonfinite(call: OpCall) -> bool:
    read = [arg for position, arg in enumerate(call.args) if position not in call.operator.unread]
    return any(call.before[id(t)] if id(t) in call.before else scan(t) for t in tensors_in(read))


def _is_copy(operator: Operator, args: Any, result: Any) -> bool:
    """Under inference_mode, `reshape` and `to` arrive undecomposed, and may have copied."""
    return operator.may_copy and storage_of(result) is not storage_of(args[0])


def _arguments_for(args: Any, result: Any, output: Tensor) -> Any:
    """Of a foreach or fused operation's lists, the items that belong with this output."""
    for group in (result, *args):
        for index, item in enumerate(group if isinstance(group, list | tuple) else ()):
            if item is output:
                return [
                    arg[index] if isinstance(arg, list | tuple) and len(arg) == len(group) else arg
                    for arg in args
                ]
    return args
