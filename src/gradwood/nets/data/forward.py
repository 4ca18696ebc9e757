"""Calling a model on a batch, and taking its loss."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from gradwood.loop.pytorch.buffers import unwrapped
from gradwood.loop.pytorch.nests import loss_in
from gradwood.nets.data.batch import LABELS, Batch, MappingBatch
from gradwood.runtime.errors import GradwoodError

ForwardFn = Callable[[Any], Any]
LossFn = Callable[[Any, Any], Any]

RESERVED_NAMES = ("loss", "val_loss", "step_loss", "lr", "epoch", "step", "elapsed_secs")


class Loss(NamedTuple):
    total: Tensor
    parts: Mapping[str, float]


def outputs_for(forward_fn: ForwardFn, batch: Batch, loss_fn: LossFn | None) -> Any:
    """A model gets a mapping's labels only if it is to compute the loss."""
    inputs = batch.inputs
    if loss_fn is None:
        return call(forward_fn, inputs)
    if not isinstance(batch, MappingBatch):
        return forward_fn(inputs)
    return call(forward_fn, {key: inputs[key] for key in inputs if key != LABELS})


def call(forward_fn: Callable[..., Any], inputs: Any) -> Any:
    """Pass a mapping as keywords, unless the function is written to take it whole."""
    if isinstance(inputs, Mapping):
        function = unwrapped(forward_fn).forward if isinstance(forward_fn, Module) else forward_fn
        is_method = inspect.ismethod(function)
        plain = function.__func__ if inspect.ismethod(function) else function
        # Only a function that holds nothing is cached, so that no model is kept alive.
        is_light = inspect.isfunction(plain) and plain.__closure__ is None
        decide = _takes_keywords if is_light else _takes_keywords.__wrapped__
        if decide(plain, is_method, tuple(inputs)):
            return forward_fn(**inputs)
    return forward_fn(inputs)


@lru_cache(maxsize=64)
def _takes_keywords(function: Callable[..., Any], is_method: bool, keys: tuple[Any, ...]) -> bool:
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in
        return False

    def binds(*args: None, **kwargs: None) -> bool:
        try:
            return bool(signature.bind(*[None] * is_method, *args, **kwargs))
        except TypeError:
            return False

    if not all(isinstance(key, str) for key in keys):
        return False
    names_some = not signature.parameters.keys().isdisjoint(keys)
    return not binds(None) or (names_some and binds(**dict.fromkeys(keys)))


def loss_of(outputs: Any, batch: Batch, loss_fn: LossFn | None) -> Loss:
    if loss_fn is None:
        if (own := loss_in(outputs)) is None:
            raise GradwoodError(
                "No loss function is set, and the model returned no loss of its own. Call "
                "set_loss, or give the model the labels that it needs in each batch."
            )
        return Loss(own, _parts_of(outputs))
    result = loss_fn(outputs, batch.targets)
    is_plain = isinstance(result, Tensor)
    total = result if is_plain else loss_in(result)
    if total is None or total.numel() != 1:
        kind = repr(type(result)) if total is None else f"shape {tuple(total.shape)}"
        raise GradwoodError(
            f"The loss function returned {kind}. Make it return the batch's mean loss, as a "
            "tensor of one value, or a dict that has that under 'loss' beside its named parts."
        )
    return Loss(total, {} if is_plain else _parts_of(result))


def _parts_of(result: Any) -> dict[str, float]:
    if not isinstance(result, Mapping):
        return {}
    return {
        str(name): float(value.item() if isinstance(value, Tensor) else value)
        for name, value in result.items()
        if name not in RESERVED_NAMES
        and (isinstance(value, Real) or (isinstance(value, Tensor) and not value.ndim))
    }


def predicts_next_token(roots: list[Module]) -> bool:
    """Hugging Face's causal language models shift the labels, so the first is never scored."""
    for module in (module for root in roots for module in root.modules()):
        if callable(getattr(type(module), "can_generate", None)):
            model: Any = module
            return model.can_generate() and not getattr(model.config, "is_encoder_decoder", False)
    return False
