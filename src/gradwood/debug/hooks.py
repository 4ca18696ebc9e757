"""The changes to PyTorch that last while any trace is open."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradwood.debug.tracing import open_traces


class _Hooks:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        autograd: Any = torch.autograd
        with self._lock:
            if not self._users:
                # A function that first meets a dispatch mode would stay uncompiled for good.
                self._stance = torch.compiler.set_stance("force_eager")
                self._run_backward = autograd._engine_run_backward
                autograd._engine_run_backward = self._backward
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    autograd._engine_run_backward = self._run_backward
                    self._stance.__exit__(None, None, None)

    def _backward(self, roots: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
        """Both backward() and grad() come through here; no dispatch mode sees their results."""
        # A backward pass inside another, as in checkpointing, starts from no loss.
        traces = () if torch._C._current_autograd_node() is not None else open_traces()
        for trace in traces:
            if trace._tracer is not None and trace._blame is None:
                trace._tracer.before_backward(roots, seeds)
        results = self._run_backward(roots, seeds, *args, **kwargs)
        for trace in traces:
            if trace._tracer is not None and trace._blame is None:
                trace._tracer.after_backward(results)
        return results


hooks = _Hooks()
