"""Plain advice for the known causes of NaN and Inf."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradwood.debug.pytorch.sites import Site
from gradwood.debug.record.entries import IntermediateValue
from gradwood.debug.record.scan import floats

BAD_DATA = (
    "The values were already NaN or Inf when this line used them. Fill in or drop them where the "
    "data or the weights are loaded."
)
STALE_GRADIENT = (
    "A parameter's .grad held NaN or Inf before this backward pass added to it. Call zero_grad() "
    "first."
)
UNINITIALISED = (
    "This memory was read before anything was written to it. Use torch.zeros, or initialise it."
)
MASK_IN_LOSS = (
    "This infinity was written as a constant and never masked out. If it is a mask, check that no "
    "target falls on a masked position."
)
UNSELECTED = (
    "The loss stayed finite, but what torch.where or a mask drops still takes part in the backward "
    "pass, as 0 times NaN. Make the input safe before this line."
)
HIDDEN_BY_SCALER = "The loss scale has fallen below 1, so scaling is not what overflows."
ALWAYS_SKIPPED = "GradScaler skips these updates, but no loss scale can make them finite."
NORM_OVERFLOW = (
    "Every gradient is finite, but their norm is not, so clipping multiplies them all by zero. "
    "Find what makes them so large, or scale the loss down."
)
ONLY_COMPILED = (
    "The step is finite when it runs eagerly, and not under torch.compile, so no line is named. "
    "Compiled code rounds, and draws random numbers, differently. Try backend='aot_eager', then "
    "torch.compiler.disable on parts of the model."
)

_LOG = (
    "Clamp the argument above zero. For a cross-entropy, use log_softmax, logsigmoid or a loss "
    "that takes logits."
)
_EMPTY_ROW = (
    "A row is masked out entirely, so it has nothing to attend to or sum over. Leave one position "
    "unmasked, or skip such rows."
)
_SLOPE_AT_ZERO = "The slope of a root is infinite at zero. Add a small epsilon under the root."
_EXP = "exp() overflowed. Subtract the maximum first, or use softmax, logsumexp or softplus."
_ARC = "Rounding can leave the argument at or beyond ±1. Clamp it to just inside."
_EMPTY_MEAN = "It averages over nothing: the selection is empty, or every target is ignored."
_ONE_VALUE = "The sample variance of one value is 0/0. Use correction=0, or skip such batches."

_DIVISOR = {"reciprocal": 0, "div": 1, "remainder": 1, "fmod": 1, "addcdiv": 2}

# By the name of the forward operation.
_FORWARD = {
    **dict.fromkeys(("exp", "exp2", "expm1", "sinh", "cosh"), _EXP),
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), _ARC),
    **dict.fromkeys(("std", "var", "std_mean", "var_mean"), _ONE_VALUE),
    **dict.fromkeys(("mean", "nll_loss_forward", "nll_loss2d_forward", "mse_loss"), _EMPTY_MEAN),
    "rsqrt": "The argument is zero or negative. Add a small epsilon.",
    "sqrt": "The argument is negative, often by rounding. Clamp it to a small positive value.",
    "logit": "The argument is 0 or 1, or beyond. Pass eps.",
    "_ctc_loss": "A target is too long for its input. Check the lengths, or set zero_infinity.",
}
_BACKWARD = {
    **dict.fromkeys(("sqrt", "pow", "rsqrt"), _SLOPE_AT_ZERO),
    **dict.fromkeys(("acos", "asin", "acosh", "atanh"), _ARC),
    **dict.fromkeys(("log", "log2", "log10", "log1p", "xlogy"), f"The argument is zero. {_LOG}"),
    **dict.fromkeys(("logsumexp", "logaddexp", "logcumsumexp"), _EMPTY_ROW),
    **dict.fromkeys(("div", "reciprocal"), "The divisor is zero or tiny. Add a small epsilon."),
    **dict.fromkeys(
        ("_linalg_eigh", "_linalg_svd", "linalg_eig"),
        "The gradient is undefined where eigenvalues or singular values repeat. Add a jitter.",
    ),
}


def hint_for(
    base: str,
    site: Site,
    arguments: Sequence[Any],
    inputs: Sequence[IntermediateValue],
    output: Tensor,
    masked: bool,
) -> str | None:
    """Advice on a fault. `inputs` summarises `arguments`; `masked` says that one held a mask."""
    by_zero = base in _DIVISOR and _holds_zero(arguments[_DIVISOR[base]])
    half = output.dtype is torch.float16
    if site.phase == "optimizer" and by_zero and half:
        return (
            "The optimizer's epsilon rounds to zero in float16. Keep the weights in float32 and "
            "use autocast, or raise eps to 1e-4."
        )
    forward = (site.forward_operation or "").rpartition(".")[2].removesuffix("_")
    if forward in _BACKWARD:
        return _BACKWARD[forward]
    if masked:
        if "softmax" in base or "attention" in base:
            return _EMPTY_ROW
        return (
            "An infinity that was written on purpose met a zero or another infinity. Select with "
            "masked_fill or torch.where, or use a large finite value."
        )
    if by_zero:
        return "The divisor is zero. Add a small epsilon, clamp it, or skip the empty case."
    if base in ("log", "log2", "log10", "log1p", "xlogy"):
        return f"The logarithm of zero is -Inf, and that of a negative number NaN. {_LOG}"
    largest = max((max(-entry.min, entry.max) for entry in inputs), default=0.0)
    if base == "pow" and inputs and inputs[0].min <= 0 and largest < 100:
        return "A fractional power of a negative number is NaN, and a negative power of zero Inf."
    overflows = base in ("mean", "mse_loss", "std", "var") and largest > 100
    if base in _FORWARD and not overflows:
        return _FORWARD[base]
    if half:
        return "float16 ends at 65504. Use bfloat16, or do this step in float32."
    if largest > 1e9:
        return "The inputs are huge. If they grew during training, lower the learning rate or clip."
    return None


def is_singular(base: str, arguments: Sequence[Any]) -> bool:
    """Say whether the operation met a pole, where smaller gradients would not have helped."""
    position = 0 if base in ("pow", "rsqrt", "log") else _DIVISOR.get(base)
    return position is not None and _holds_zero(arguments[position])


def _holds_zero(divisor: Any) -> bool:
    if not isinstance(divisor, Tensor):
        return divisor == 0
    values = floats(divisor) if divisor.is_floating_point() else divisor
    return values is not None and bool((values == 0).any())
