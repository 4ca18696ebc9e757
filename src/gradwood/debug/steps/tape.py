"""A record of a loop that gave the guard no function: the model's calls, and the loss's code.

The model runs unwatched. From its return to the backward pass, a function mode notes each call of
PyTorch with its line, which costs microseconds since a loss has few.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradwood.debug.record.frames import user_line
from gradwood.debug.record.scan import count_examples, scan, unobserved
from gradwood.debug.torch_internals import function_modes
from gradwood.loop.pytorch.nests import loss_in, tensors_in

MAX_CALLS = 4096
_MAX_EVAL_CALLS = 8  # with gradients but no backward pass; their batches are held
_READS = (Tensor.__bool__, Tensor.__float__, Tensor.item)  # by which a program tests its loss
_ALSO_KEPT = (Tensor.__setitem__, *_READS)  # though they return no tensor


class _Result(NamedTuple):
    """Stands for a tensor that an earlier call returned, so that the tensor can be freed."""

    call: int
    place: int


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    line: tuple[str | None, int | None]
    has_grad: bool
    autocast: torch.dtype | None


class Tape:
    """One iteration's calls. Calling it runs them again, and returns the loss."""

    def __init__(self, device: torch.device, training: bool) -> None:
        self.calls: list[_Call] = []
        self.is_finished = False
        self.is_doubted = False  # the program has looked at a loss that is not finite
        self._device, self._training = device.type, training
        self._results: dict[int, tuple[weakref.ref[Tensor], _Result]] = {}
        self._loss: _Result | None = None

    def is_abandoned(self, training: bool) -> bool:
        """Say whether no backward pass is coming, as after a validation without no_grad."""
        if not self._training:
            repeats = sum(call.function is self.calls[0].function for call in self.calls)
            if training or repeats >= _MAX_EVAL_CALLS:
                return True
        return len(self.calls) >= MAX_CALLS

    def add(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> int:
        on = torch.is_autocast_enabled(self._device)
        autocast = torch.get_autocast_dtype(self._device) if on else None
        arguments = _mapped(lambda value: self._result_for(value) or value, (args, kwargs))
        self.calls.append(
            _Call(function, arguments, user_line(), torch.is_grad_enabled(), autocast)
        )
        return len(self.calls) - 1

    def note_read(self) -> None:
        live = (ref() for ref, _ in self._results.values())
        losses = (each for each in live if each is not None and each.requires_grad)
        self.is_doubted = self.is_doubted or any(not each.ndim and scan(each) for each in losses)

    def returned(self, call: int, tensors: list[Tensor]) -> None:
        for place, tensor in enumerate(tensors):
            self._results[id(tensor)] = weakref.ref(tensor), _Result(call, place)

    def _result_for(self, value: Any) -> _Result | None:
        known = self._results.get(id(value))
        return known[1] if known is not None and known[0]() is value else None

    def finish(self, loss: Tensor) -> None:
        if not self.is_finished:
            self.is_finished, self._loss, self._results = True, self._result_for(loss), {}

    @property
    def batch(self) -> Any:
        """The model's inputs, and then whatever else the loss read that has as many examples."""
        args, kwargs = self.calls[0].arguments
        count, known = count_examples((args, kwargs)), set(tensors_in((args, kwargs)))
        read = dict.fromkeys(tensors_in([call.arguments for call in self.calls[1:]]))
        targets = [
            t for t in read if t not in known and not t.requires_grad and count_examples(t) == count
        ]
        parts = (*args, *[kwargs] * bool(kwargs), *targets)
        return parts[0] if len(parts) == 1 else parts

    def __call__(self, _: Any) -> Tensor | None:
        results: list[list[Tensor]] = []
        copies: dict[Tensor, Tensor] = {}
        own_loss = None

        def resolved(value: Any) -> Any:
            if isinstance(value, _Result):
                return results[value.call][value.place]
            if not isinstance(value, Tensor) or (value.is_leaf and value.requires_grad):
                return value
            if value not in copies:  # a call may write to it, and its own graph has been freed
                copies[value] = value.detach().requires_grad_(value.requires_grad).clone()
            return copies[value]

        for call in self.calls:
            args, kwargs = _mapped(resolved, call.arguments)
            autocast = torch.autocast(self._device, call.autocast, call.autocast is not None)
            with torch.set_grad_enabled(call.has_grad), autocast:
                result = _caller_at(*call.line)(call.function, args, kwargs)
            results.append(tensors_in(result))
            if isinstance(call.function, torch.nn.Module):
                own_loss = loss_in(result)
        return own_loss if self._loss is None else resolved(self._loss)


class Recorder(TorchFunctionMode):
    """Adds to `tape` while it is on the stack of modes, which it never shares with an outer one."""

    def __init__(self) -> None:
        super().__init__()
        self.tape: Tape | None = None
        self._is_busy = False  # PyTorch has taken it off the stack, and will put it back

    def start(self) -> None:
        if not function_modes() and not self._is_busy:
            self.__enter__()

    def pause(self) -> None:
        if function_modes()[-1:] == [self]:
            self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return self._record(func, args, kwargs or {})

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tape, self._is_busy = self.tape, True
        tensors: list[Tensor] | None = None
        try:
            result = func(*args, **kwargs)
            tensors = tensors_in(result)
            return result
        finally:  # a call that raises is kept too, since a NaN may be why
            self._is_busy = False
            is_open = tape is not None and not tape.is_finished and len(tape.calls) < MAX_CALLS
            if tape and is_open and (tensors is None or tensors or func in _ALSO_KEPT):
                tape.returned(tape.add(func, args, kwargs), tensors or [])
                if func in _READS:
                    with unobserved():
                        tape.note_read()


def _mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    if type(nest) in (tuple, list):
        return type(nest)([_mapped(function, part) for part in nest])
    if type(nest) is dict:
        return {key: _mapped(function, part) for key, part in nest.items()}
    return function(nest)


def _caller_at(filename: str | None, lineno: int | None) -> Callable[..., Any]:
    """Return a function that makes a call, and whose frame the tracer takes for that line's."""
    caller = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731
    if filename is not None and lineno is not None:
        caller.__code__ = caller.__code__.replace(co_filename=filename, co_firstlineno=lineno)
    return caller
