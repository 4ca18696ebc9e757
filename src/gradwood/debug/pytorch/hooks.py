"""The changes to PyTorch and `os` that last while any trace is open."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradwood.debug.pytorch.dispatch import Tracer
from gradwood.debug.pytorch.listeners import Listener
from gradwood.debug.torch_internals import RUN_BACKWARD, current_node


class _Hooks:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                # A function that first meets a dispatch mode would stay uncompiled for good.
                self._undo.push(torch.compiler.set_stance("force_eager"))
                self._wrap(torch.autograd, RUN_BACKWARD, _backward)
                self._wrap(torch.Tensor, "numpy", _read_out)
                self._wrap(torch.Tensor, "tolist", _read_out)
                self._wrap(os, "_exit", _exit)
                self._wrap(torch, "compile", _compile)
                self._undo.callback(register_optimizer_step_post_hook(_stepped).remove)
                self._undo.callback(_ClipListener().listen().stop)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, original)
        else:  # inherited
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k)))


class _Active(threading.local):
    tracers: tuple[Tracer, ...] = ()


_hooks, _active = _Hooks(), _Active()


@contextmanager
def hooked(tracer: Tracer) -> Iterator[None]:
    """Show this thread's operations, backward passes and reads of tensors to the tracer."""
    with _hooks.installed(), tracer.attached():
        _active.tracers += (tracer,)
        try:
            yield
        finally:
            _active.tracers = tuple(other for other in _active.tracers if other is not tracer)


def _tracers() -> list[Tracer]:
    """Return this thread's tracers that have no blame yet."""
    return [tracer for tracer in _active.tracers if tracer.trace._blame is None]


def _backward(original: Any, roots: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
    """Both backward() and grad() come through here; no dispatch mode sees their results."""
    # A backward pass inside another, as in checkpointing, starts from no loss.
    if current_node() is not None:
        return original(roots, seeds, *args, **kwargs)
    for tracer in _tracers():
        tracer.before_backward(roots, seeds)
    results = original(roots, seeds, *args, **kwargs)
    for tracer in _tracers():
        tracer.after_backward(results)
    return results


def _read_out(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    for tracer in _tracers():
        tracer.read_out(tensor)
    return original(tensor, *args, **kwargs)


def _compile(original: Any, *args: Any, **kwargs: Any) -> Any:
    for tracer in _tracers():
        tracer.saw_compile = True
    return original(*args, **kwargs)


def _stepped(optimizer: Any, *_: Any) -> None:
    for tracer in _tracers():
        tracer.stepped(optimizer)


class _ClipListener(Listener):
    def clipping(self, parameters: list[torch.Tensor], max_norm: float, norm: torch.Tensor) -> None:
        for tracer in _tracers():
            tracer.clipping(parameters, max_norm, norm)


def _exit(original: Any, status: int) -> None:
    """No `with` block gets to end, so this is the last chance to call `on_blame`."""
    for tracer in reversed(_tracers()):
        if blame := tracer.outstanding(SystemExit(status)):
            tracer.trace._report(blame)
    original(status)


def _pause_in_child() -> None:
    """A DataLoader's forked workers inherit the tracers, and have nobody to report to."""
    for tracer in _active.tracers:
        tracer.paused = True
    _active.tracers = ()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pause_in_child)
