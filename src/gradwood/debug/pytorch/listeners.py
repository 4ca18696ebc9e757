"""Events that PyTorch has no hook for: a backward pass, clipping, and GradScaler's calls."""

import functools
import threading
import weakref
from typing import Any, Self

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn.utils import clip_grad

from gradwood.debug.torch_internals import APPLY_CLIPPING, current_node


class Listener:
    """PyTorch's functions are wrapped from the first `listen` to the last `stop`."""

    def calling_backward(self) -> None:
        """`Tensor.backward` was called. No function mode has taken the call yet."""

    def starting_backward(self, loss: Tensor) -> None:
        """A backward pass is about to start from this scalar, and not within another."""

    def scaling(self, loss: Tensor) -> None:
        """GradScaler is about to scale this scalar."""

    def clipping(self, parameters: list[Tensor], max_norm: float, norm: Tensor) -> None:
        """`clip_grad_norm_` has found the norm, and is about to use it."""

    def scaler_stepped(self, scaler: GradScaler, optimizer: Any) -> None:
        """`GradScaler.step` has returned, whether or not it called the optimizer."""

    def listen(self) -> Self:
        with _lock:
            _listeners.add(self)
            for owner, name, wrapper in () if _originals else _WRAPPERS:
                _originals[owner, name] = original = getattr(owner, name)
                setattr(owner, name, functools.wraps(original)(wrapper(original)))
        return self

    def stop(self) -> None:
        with _lock:
            _listeners.discard(self)
            for owner, name, _ in () if _listeners or not _originals else _WRAPPERS:
                setattr(owner, name, _originals.pop((owner, name)))


def _active() -> list[Listener]:
    return [] if torch.compiler.is_compiling() else list(_listeners)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point()


def _tensor_backward(original: Any) -> Any:
    def backward(*args: Any, **kwargs: Any) -> Any:
        for listener in _active():
            listener.calling_backward()
        return original(*args, **kwargs)

    return backward


def _backward(original: Any) -> Any:
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        for listener in _active():
            if _is_scalar(tensors) and current_node() is None:
                listener.starting_backward(tensors)
        original(tensors, *args, **kwargs)

    return backward


def _scale(original: Any) -> Any:
    def scale(self: GradScaler, outputs: Any) -> Any:
        for listener in _active() if _is_scalar(outputs) else ():
            listener.scaling(outputs)
        return original(self, outputs)

    return scale


def _clip(original: Any) -> Any:
    def clip(
        parameters: Any, max_norm: float, total_norm: Tensor, *args: Any, **kwargs: Any
    ) -> None:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        for listener in _active():
            listener.clipping(parameters, max_norm, total_norm)
        original(parameters, max_norm, total_norm, *args, **kwargs)

    return clip


def _step(original: Any) -> Any:
    def step(self: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, optimizer, *args, **kwargs)
        for listener in _active() if self.is_enabled() else ():
            listener.scaler_stepped(self, optimizer)
        return result

    return step


_WRAPPERS = (
    (Tensor, "backward", _tensor_backward),
    (torch.autograd, "backward", _backward),
    (clip_grad, APPLY_CLIPPING, _clip),
    (torch.nn.utils, "clip_grads_with_norm_", _clip),  # the same function's public name
    (GradScaler, "scale", _scale),
    (GradScaler, "step", _step),
)
_lock = threading.Lock()
_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
_originals: dict[tuple[Any, str], Any] = {}
