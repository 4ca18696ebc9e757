"""A run's losses, gradient norms and updates, in memory that does not grow with its length."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradwood.debug.health.span import Span
from gradwood.debug.record.blame import Blame
from gradwood.debug.record.scan import unobserved
from gradwood.runtime.files import StrPath, atomic_writer

MAX_SPANS = 400
SWEEP_INTERVAL = 100  # updates between looks at all the weights


class Health:
    """What a guard or a Trainer has seen in this process. `write` makes a page of it."""

    def __init__(self, named: Callable[[], Mapping[str, Any]]) -> None:
        self.updates = self.clipped = self.skipped = 0
        self.failure: str | None = None
        self.blame: Blame | None = None
        self._named = named
        self._spans: list[Span] = []
        self._width = 1
        self._columns: dict[Tensor, None] = {}  # the parameters, in the order of a span's norms
        self._ids: list[int] = []
        self._fingerprints: dict[Tensor, float] = {}
        self._moved: set[Tensor] = set()
        self._resting: list[tuple[int, int]] = []  # iterations, and how many had not moved by then

    @property
    def unmoved(self) -> list[str]:
        """The names of the parameters that require a gradient, and that no update has changed."""
        with unobserved():
            resting = self._find_resting()
        names = {tensor: str(name) for name, tensor in reversed([*self._parameters().items()])}
        return [names[parameter] for parameter in resting if parameter in names and self.updates]

    def write(self, path: StrPath) -> None:
        """Write one HTML file, which needs no script or network."""
        from gradwood.debug.health.page import render

        names = {tensor: str(name) for name, tensor in reversed([*self._parameters().items()])}
        columns = [names.get(tensor, "other") for tensor in self._columns]
        unmoved = self.unmoved
        resting = [
            *self._resting,
            *[(s.start + self._width - 1, len(unmoved)) for s in self._spans[-1:]],
        ]
        page = render(self._spans, columns, resting, unmoved, self.failure, self.blame)
        with atomic_writer(path) as stream:
            stream.write(page.encode(errors="replace"))

    def add_loss(self, iteration: int, loss: float) -> None:
        if math.isfinite(loss):
            span = self._span(iteration)
            span.loss_sum += loss
            span.losses += 1

    def add_skip(self, iteration: int) -> None:
        self.skipped += 1
        self._span(iteration).skipped += 1

    def add_update(
        self, iteration: int, parameters: list[Tensor], norms: list[float], clipped: bool
    ) -> None:
        """Call this just before the update, with the gradients' norms from before clipping."""
        if not self.updates % SWEEP_INTERVAL:
            self._sweep(iteration)
        span = self._span(iteration)
        self.updates, span.updates = self.updates + 1, span.updates + 1
        self.clipped, span.clipped = self.clipped + clipped, span.clipped + clipped
        if list(map(id, parameters)) != self._ids:  # not all that have ever had a gradient
            known = dict(zip(parameters, norms, strict=True))
            self._columns |= dict.fromkeys(parameters)
            self._ids = list(map(id, self._columns))
            norms = [known.get(parameter, 0.0) for parameter in self._columns]
        span.add_norms(norms)

    def _span(self, iteration: int) -> Span:
        if len(self._spans) > MAX_SPANS:
            spans, self._spans, self._width = self._spans, [], self._width * 2
            for span in spans:
                self._span(span.start).merge(span)
        start = iteration - iteration % self._width
        if not self._spans or self._spans[-1].start != start:
            self._spans.append(Span(start))
        return self._spans[-1]

    def _parameters(self) -> dict[str, Tensor]:
        named = self._named().items()
        return {k: p for k, p in named if getattr(p, "requires_grad", False) and not is_lazy(p)}

    def _sweep(self, iteration: int) -> None:
        with unobserved():
            for parameter in self._parameters().values():
                if parameter not in self._fingerprints and parameter not in self._moved:
                    self._fingerprints[parameter] = _fingerprint(parameter)
            count = len(self._find_resting())
        if not self._resting or self._resting[-1][1] != count:
            self._resting.append((iteration, count))

    def _find_resting(self) -> list[Tensor]:
        """A parameter that has moved once is never looked at again."""
        for parameter, fingerprint in list(self._fingerprints.items()):
            if _fingerprint(parameter) != fingerprint:
                self._moved.add(parameter)
                del self._fingerprints[parameter]
        return list(self._fingerprints)


def _fingerprint(parameter: Tensor) -> float:
    """In float64, a change to the last bit of nearly any one value shows in the norm."""
    values = parameter.detach().to_dense().abs().nan_to_num(0, 0, 0)
    return torch.linalg.vector_norm(values.cpu(), dtype=torch.float64).item()
