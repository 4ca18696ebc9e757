"""Running a saved step again under the tracer."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from gradwood.debug.pytorch.hints import ONLY_COMPILED
from gradwood.debug.record.blame import Blame
from gradwood.debug.record.scan import NEGATIVE_INF, scan, unobserved
from gradwood.debug.steps import module_numbers
from gradwood.debug.steps.references import referenced_by
from gradwood.debug.steps.saved_step import Model, SavedStep, tensors_of
from gradwood.debug.torch_internals import has_compiled
from gradwood.debug.tracing import Trace, mark_batch, open_traces
from gradwood.loop.pytorch import randomness
from gradwood.loop.pytorch.nests import loss_in, to_device
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath

StepFn = Callable[[Any], Any]


def replay(
    path: StrPath, step_fn: StepFn, *, model: Model | None = None, optimizer: Any = None
) -> Blame | None:
    """Load a saved step into the model, run `step_fn(batch)` under the tracer, and give the blame.

    `step_fn` returns the loss, and may also run the backward pass and the optimizer. The model and
    the optimizer are those that it refers to, unless they are given.
    """
    step = SavedStep.read(path)
    sources = step_fn, getattr(getattr(step_fn, "__self__", None), "__dict__", None)
    if model is None:
        roots = referenced_by(Module, *sources)
        model = next((part for root in roots for part in root.modules() if step.fits(part)), None)
    if model is None or not step.fits(model):
        raise GradwoodError(
            f"No model was found with the names and shapes that {path} has, such as "
            f"{next(iter(step.weights), None)!r}. Build it as it was built, and pass it as model=."
        )
    optimizers = referenced_by(Optimizer, *sources) if optimizer is None else listed(optimizer)
    if optimizers and len(optimizers) != len(step.optimizers):
        raise GradwoodError(
            f"{path} has the states of {len(step.optimizers)} optimizers, and {len(optimizers)} "
            "were found. Pass them as optimizer=, in their order."
        )
    run = Replay(step, [step_fn] * len(step.batches), model, optimizers)
    blame = run.blame()
    if blame is None and run.failure is not None:
        raise run.failure
    return blame


def listed(optimizers: Any) -> list[Any]:
    """Return one optimizer, or a list or mapping of them, as a list."""
    if isinstance(optimizers, Mapping):
        return list(optimizers.values())
    return list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]


class Replay:
    """Runs each batch through its function, and does whatever of the step those leave out."""

    def __init__(
        self, step: SavedStep, functions: Sequence[StepFn], model: Model, optimizers: Sequence[Any]
    ) -> None:
        self._step, self._functions = step, functions
        self._model, self._optimizers = model, optimizers
        self._device = next((t.device for t in tensors_of(model).values()), torch.device("cpu"))
        self._runs_backward = False  # the functions do, as only a trace can tell
        self.failure: BaseException | None = None

    def blame(self, ending: BaseException | None = None) -> Blame | None:
        """`ending` is raised after the batches, for functions that lack the code that raised it."""
        trace, frames = Trace(), None if ending is None else ending.__traceback__
        try:
            with trace:
                self.run(trace, updates=ending is None)
                if ending is not None:
                    raise ending
        except (Exception, SystemExit) as error:  # it may be a symptom, and must not hide the blame
            self.failure = error
        if ending is not None:
            ending.__traceback__ = frames
        last = max((iteration for iteration, *_ in self._step.batches), default=0)
        blame = trace.blame or (None if self.failure else compiled_blame(self._is_finite, last))
        for outer in open_traces() if blame else ():
            outer._report(blame)  # type: ignore[arg-type]
        return blame

    def _is_finite(self) -> bool:
        losses = self.run(None, updates=False)
        live = tensors_of(self._model)
        gradients = [tensor.grad for tensor in live.values() if tensor.grad is not None]
        weights = [live[name] for name, saved in self._step.weights.items() if not scan(saved)]
        spoiled = any(scan(weight) > NEGATIVE_INF for weight in weights)
        return not (spoiled or any(map(scan, (*losses, *gradients))))

    def run(self, trace: Trace | None, updates: bool) -> list[Tensor]:
        """Return the losses."""
        step, stepped, losses = self._step, [], []
        with ExitStack() as stack:
            with unobserved():
                step.restore(self._model, self._optimizers)
            stack.callback(randomness.set_state, randomness.get_state(self._device), self._device)
            stack.enter_context(torch.enable_grad())
            for optimizer in self._optimizers:
                hook = optimizer.register_step_post_hook(lambda *_: stepped.append(True))
                stack.callback(hook.remove)
            for index, step_fn in enumerate(self._functions):
                with module_numbers.applied(step.numbers_for(index, self._model)):
                    loss = self._run_batch(index, step_fn, trace)
                if loss is not None:
                    losses.append(loss.detach())
            if updates and trace is not None and trace.blame is None and not stepped:
                for optimizer in self._optimizers:
                    optimizer.step()
        return losses

    def _run_batch(self, index: int, step_fn: StepFn, trace: Trace | None) -> Tensor | None:
        step = self._step
        iteration, batch, random = step.batches[index]
        batch = to_device(batch, self._device)
        randomness.set_state(random, self._device)
        mark_batch(iteration, batch)
        passes = trace._backward_passes if trace else 0
        dtype = getattr(torch, step.autocast) if step.autocast else None
        with torch.autocast(self._device.type, dtype) if dtype else nullcontext():
            loss = loss_in(step_fn(batch))
        if trace is not None:
            self._runs_backward = trace._backward_passes > passes
        if loss is not None and loss.requires_grad and not self._runs_backward:
            (loss / len(step.batches)).backward()
        elif loss is not None and trace is not None:
            trace.check(loss)
        return loss


def compiled_blame(is_finite: Callable[[], bool], iteration: int) -> Blame | None:
    """For a step that the tracer found healthy: blame torch.compile if it fails again with it."""
    with suppress(Exception):  # such as a freed graph
        if has_compiled() and not is_finite():
            with torch.compiler.set_stance("force_eager"):
                if is_finite():
                    return replace(_COMPILED, iteration=iteration)
    return None


_COMPILED = Blame(
    phase="forward",
    operation="code that torch.compile generated",
    filename=None,
    lineno=None,
    reached="the loss or a gradient",
    hint=ONLY_COMPILED,
)
