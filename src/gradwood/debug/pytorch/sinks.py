"""Decide when a NaN or Inf has done harm: in a loss, a gradient or a parameter."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradwood.debug.pytorch.hints import (
    ALWAYS_SKIPPED,
    BAD_DATA,
    HIDDEN_BY_SCALER,
    MASK_IN_LOSS,
    NORM_OVERFLOW,
    UNSELECTED,
)
from gradwood.debug.pytorch.numpy_errors import is_from_numpy
from gradwood.debug.pytorch.origins import Cause, Origin, TaintMap, next_serial
from gradwood.debug.pytorch.sites import Locator, Site
from gradwood.debug.record.blame import Blame, Phase
from gradwood.debug.record.entries import IntermediateValue
from gradwood.debug.record.scan import (
    NEGATIVE_INF,
    floats,
    scan,
    state_tensors,
    storage_of,
    unwrapped,
)

_MAX_HOPELESS_SKIPS = 3  # in a row


class Sinks:
    """A loss or a parameter is reported at once. A gradient waits: the program may deal with it."""

    def __init__(self, taints: TaintMap, locator: Locator, report: Callable[[Blame], None]) -> None:
        self._taints = taints
        self._locator = locator
        self._report = report
        self._leaves: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._overwritten: dict[int, Tensor] = {}  # parameters written outside any update
        self._ignore_before = -1
        self._overflow: Blame | None = None
        self._is_hopeless = False  # the loss scale did not cause that overflow
        self._scaled_steps = self._hopeless_skips = 0
        self.pending: list[tuple[Tensor, Origin]] = []  # leaves whose gradient is not finite
        self.examined = False  # the program has looked at non-finite values since then
        self.scaling = False  # GradScaler has scaled a loss and not yet unscaled its gradients
        self._saw_nonfinite = False  # other than a plain mask in the forward pass
        self._kept_alive: list[Tensor] = []

    def add_leaf(self, leaf: Tensor) -> None:
        self._leaves[id(leaf)] = leaf

    def note_nonfinite(self) -> None:
        """The leaves are looked at later, perhaps after the program has let go of its model."""
        if not self._saw_nonfinite:
            self._saw_nonfinite, self._kept_alive = True, list(self._leaves.values())

    def origin_of(self, tensor: Any) -> Origin | None:
        source = self._taints.source(unwrapped(tensor)) if isinstance(tensor, Tensor) else None
        return None if source is None else source.leading()[1]

    def check(self, origin: Origin | None, tensor: Tensor | None) -> None:
        if origin is not None and not (tensor is not None and _is_masked(tensor, origin)):
            self._report(self.blame(origin, tensor, "a checked value", "forward"))

    def before_backward(self, roots: Sequence[Any], seeds: Sequence[Any]) -> None:
        for blame in self._dropped_gradients():
            return self._report(blame)
        for blame in self._bad_parameters() if self._saw_nonfinite else ():
            return self._report(blame)
        for root, seed in zip(roots, seeds, strict=False):
            origin = self.origin_of(root)
            if origin is not None and not origin.scaled and _counts_as_loss(root, seed, origin):
                return self._report(self.blame(origin, root, "the loss", "forward"))
        for blame in self._bad_buffers() if self._saw_nonfinite else ():
            return self._report(blame)

    def after_backward(self, results: Sequence[Any] | None) -> None:
        """`results` are those of autograd.grad."""
        for gradient in results or ():
            origin = self.origin_of(gradient)
            if origin is not None and not self.scaling:
                return self._report(self.blame(origin, gradient, "a gradient", "backward"))
        if self._saw_nonfinite:
            self.pending = list(self._bad_gradients())
            self.examined = self._saw_nonfinite = False
            self._kept_alive = []

    def wrote(self, tensor: Tensor, site: Site) -> None:
        """An operation has left non-finite values in an existing tensor."""
        origin = self.origin_of(tensor)
        if origin is None or origin.kind is Cause.MASK:
            return
        leaf = self._leaf_sharing(tensor)
        if leaf is None and not isinstance(tensor, torch.nn.Parameter):
            return
        if leaf is None and site.phase != "optimizer":
            # Initialisers pass through Inf on their way to finite weights.
            if origin.kind is not Cause.UNINITIALISED:
                self._overwritten[id(tensor)] = tensor
            return
        leaf = tensor if leaf is None else leaf
        self._report(self.blame(origin, tensor, self._name(leaf), "optimizer"))

    def unscaled(self) -> None:
        """GradScaler has checked the gradients, and will skip the step if they overflowed."""
        for leaf, origin in self.pending:
            self._overflow = self._gradient_blame(leaf, origin)
            self._is_hopeless = not origin.scaled
            if self._is_hopeless:
                break
        self.pending = []
        self.scaling = False
        self._ignore_before = next_serial()

    def scale_updated(self, scale: float, overflowed: bool) -> None:
        self.unscaled()
        self._scaled_steps += 1
        self._hopeless_skips = self._hopeless_skips + 1 if overflowed and self._is_hopeless else 0
        self._is_hopeless = False
        if overflowed and scale < 1 and self._overflow is not None:
            self._report(_with_hint(self._overflow, HIDDEN_BY_SCALER))
        elif self._hopeless_skips >= _MAX_HOPELESS_SKIPS and self._overflow is not None:
            self._report(_with_hint(self._overflow, ALWAYS_SKIPPED))

    def clipped(self, parameters: Sequence[Tensor], norm: Tensor) -> None:
        """The gradients are about to be divided by their norm."""
        origin = self.origin_of(norm)
        if origin and not any(p.grad is not None and scan(p.grad) for p in parameters):
            blame = self.blame(origin, norm, "the gradient norm", "optimizer")
            self._report(replace(blame, hint=NORM_OVERFLOW, examples=()))

    def stepped(self, optimizer: Any) -> None:
        """An Inf in Adam's second moment freezes its weight for good, and shows nowhere else."""
        for parameter, name, tensor in state_tensors(optimizer):
            if origin := self._fault_in(tensor):
                reached = f"the optimizer's {name} for {self._name(parameter)}"
                return self._report(self.blame(origin, tensor, reached, "optimizer"))

    def _fault_in(self, tensor: Tensor) -> Origin | None:
        origin = self.origin_of(tensor) if self._taints.knows(tensor) else None
        is_fault = origin is not None and origin.kind in (Cause.FAULT, Cause.DATA)
        return origin if origin is not None and is_fault and origin.birth is not None else None

    def _bad_buffers(self) -> Iterator[Blame]:
        for name, buffer in self._locator.buffers():
            if (origin := self._fault_in(buffer)) and scan(buffer) != NEGATIVE_INF:
                yield self.blame(origin, buffer, f"the buffer {name}", "forward")

    def outstanding(self) -> Blame | None:
        """The blame if the run ended now."""
        for leaf, origin in self._bad_gradients():
            return self._gradient_blame(leaf, origin)
        for leaf, origin in self.pending:
            if not (self.examined or origin.scaled):
                return self._gradient_blame(leaf, origin)
        if self._overflow is not None and 0 < self._hopeless_skips == self._scaled_steps:
            return _with_hint(self._overflow, ALWAYS_SKIPPED)
        return next(self._bad_parameters(), None) or next(self._bad_buffers(), None)

    def _dropped_gradients(self) -> Iterator[Blame]:
        """Gradients that were thrown away by a program that never knew they were bad."""
        for leaf, origin in self.pending:
            if leaf.grad is not None and scan(leaf.grad):
                self.note_nonfinite()
            elif not (self.examined or origin.scaled):
                yield self._gradient_blame(leaf, origin)
        self.pending = []

    def _bad_gradients(self) -> Iterator[tuple[Tensor, Origin]]:
        for leaf in list(self._leaves.values()):
            origin = self.origin_of(leaf.grad)
            if origin is not None and origin.serial > self._ignore_before:
                origin.in_gradient = True
                yield leaf, origin

    def _bad_parameters(self) -> Iterator[Blame]:
        """Parameters made non-finite other than by an update in place, as by `p.data = ...`."""
        for leaf in [*self._leaves.values(), *self._overwritten.values()]:
            if isinstance(leaf, torch.nn.Parameter) and self._taints.knows(leaf):
                origin = self.origin_of(leaf)
                if origin is not None and origin.kind is Cause.FAULT:
                    phase: Phase = "optimizer" if id(leaf) in self._leaves else "forward"
                    yield self.blame(origin, leaf, self._name(leaf), phase)

    def _leaf_sharing(self, tensor: Tensor) -> Tensor | None:
        if self._leaves.get(id(tensor)) is tensor:
            return tensor
        storage = storage_of(tensor)
        return next((leaf for leaf in self._leaves.values() if storage_of(leaf) is storage), None)

    def _name(self, leaf: Tensor) -> str:
        name = self._locator.name_of(leaf)
        kind = "parameter" if isinstance(leaf, torch.nn.Parameter) else "tensor"
        return f"the parameter {name}" if name else f"a {kind} of shape {list(leaf.shape)}"

    def _gradient_blame(self, leaf: Tensor, origin: Origin) -> Blame:
        return self.blame(origin, leaf.grad, f"the gradient of {self._name(leaf)}", "backward")

    def blame(self, origin: Origin, tensor: Tensor | None, reached: str, seen: Phase) -> Blame:
        """`seen` is the phase in which the NaN or Inf shows, unless its origin says otherwise."""
        birth, kind = origin.birth, origin.unless or origin.kind
        if birth is None:
            site = self._locator.here()
            birth = Blame(
                phase="input",
                operation="a tensor that no traced operation computed",
                filename=site.filename,
                lineno=site.lineno,
                reached=reached,
                output=None if tensor is None else IntermediateValue.from_tensor(0, "", tensor),
                hint=BAD_DATA,
            )
        if kind is Cause.DATA:
            return replace(
                birth, phase=birth.phase if is_from_numpy(birth) else "input", reached=reached
            )
        if kind is Cause.MASK:
            birth = replace(birth, hint=MASK_IN_LOSS)
        phase = birth.phase
        if phase not in ("backward", "optimizer"):
            phase = "backward" if origin.in_gradient and seen == "optimizer" else seen
            if phase == "backward" and kind is Cause.FAULT:
                birth = _with_hint(birth, UNSELECTED)
        return replace(birth, phase=phase, reached=reached)


def _with_hint(blame: Blame, hint: str) -> Blame:
    return replace(blame, hint=" ".join(filter(None, (blame.hint, hint))))


def _is_masked(tensor: Tensor, origin: Origin) -> bool:
    certain = origin.kind is Cause.MASK and origin.unless is None
    return certain and tensor.numel() > 1 and scan(unwrapped(tensor)) == NEGATIVE_INF


def _counts_as_loss(root: Tensor, seed: Any, origin: Origin) -> bool:
    """A scalar does. Of a larger tensor only the elements that are given a gradient do."""
    if root.numel() == 1:
        return True
    if origin.kind is Cause.MASK or not isinstance(seed, Tensor):
        return False
    root, seed = unwrapped(root), unwrapped(seed)
    plain = all(floats(tensor) is tensor for tensor in (root, seed))
    return plain and root.shape == seed.shape and bool(scan(root[seed != 0]))
