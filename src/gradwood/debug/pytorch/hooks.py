"""The changes to PyTorch and `os` that last while any trace is open."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from gradwood.debug.tracing import open_traces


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
                self._wrap(torch.autograd, "_engine_run_backward", _backward)
                self._wrap(torch.Tensor, "numpy", _read_out)
                self._wrap(torch.Tensor, "tolist", _read_out)
                self._wrap(os, "_exit", _exit)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        usual = getattr(owner, name)
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, usual)
        else:  # inherited
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, functools.wraps(usual)(lambda *a, **k: wrapper(usual, *a, **k)))


def _tracers() -> Iterator[Any]:
    """Those of this thread that have no blame yet."""
    return (it._tracer for it in open_traces() if it._tracer is not None and it._blame is None)


def _backward(usual: Any, roots: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
    """Both backward() and grad() come through here; no dispatch mode sees their results."""
    # A backward pass inside another, as in checkpointing, starts from no loss.
    if torch._C._current_autograd_node() is not None:
        return usual(roots, seeds, *args, **kwargs)
    for tracer in _tracers():
        tracer.before_backward(roots, seeds)
    results = usual(roots, seeds, *args, **kwargs)
    for tracer in _tracers():
        tracer.after_backward(results)
    return results


def _read_out(usual: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    for tracer in _tracers():
        tracer.read_out(tensor)
    return usual(tensor, *args, **kwargs)


def _exit(usual: Any, status: int) -> None:
    """No `with` block gets to end, so this is the last chance to call `on_blame`."""
    for trace in reversed(open_traces()):
        trace._conclude(SystemExit(status))
    usual(status)


hooks = _Hooks()
