"""Any per-row PyTorch loss as a custom objective."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from gradwood.metrics import Labels
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, import_extra
from gradwood.runtime.workers import current

_MIN_HESSIAN = 1e-16


def autograd_objective(loss_fn: Callable[[Any, Any], Any]) -> Callable[..., tuple[Array, Array]]:
    """Turn `loss_fn(margin, label)` into an objective, with derivatives by PyTorch's autograd.

    `loss_fn` gets float32 tensors, (n_rows,) or (n_rows, n_outputs), and returns each row's loss,
    not their mean. The result is called as `objective(margin, dmatrix)`, or as estimators call
    it, `objective(label, margin, sample_weight=None)`, and returns the weighted gradient and
    hessian in the margin's shape.

    A negative second derivative counts by its size, so that steps go downhill. An output with no
    curvature in any row, as under an absolute error, gets a hessian of 1.
    """
    import_extra("torch", "torch", "autograd_objective")
    if not callable(loss_fn):
        raise GradwoodError(f"autograd_objective takes a loss function, not {loss_fn!r}.")
    return _AutogradObjective(loss_fn)


class _AutogradObjective:
    """A class rather than a closure, so that estimators which hold one can be pickled."""

    def __init__(self, loss_fn: Callable[[Any, Any], Any]) -> None:
        self._loss_fn = loss_fn
        self.__name__ = getattr(loss_fn, "__name__", type(loss_fn).__name__)

    def __call__(
        self, first: Any, second: Any, sample_weight: npt.ArrayLike | None = None
    ) -> tuple[Array, Array]:
        if not len(first):  # a worker with no rows
            current().gather(None)
            return np.empty(np.shape(first)), np.empty(np.shape(first))
        if hasattr(second, "get_label"):
            margin, sizes = first, second.get_group()
            values = np.reshape(second.get_label(), (len(margin), -1))
            bounds = np.append(0, np.cumsum(sizes, dtype=np.int64))
            labels = Labels(values, second.get_weight(), bounds if len(sizes) else None)
        else:
            weights = None if sample_weight is None else np.asarray(sample_weight)
            margin, labels = second, Labels(np.reshape(first, (len(second), -1)), weights)
        margins = np.array(margin, np.float32).reshape(len(margin), -1)
        if labels.columns.shape[1] != len(margins) or not labels.n_targets:
            raise GradwoodError(f"The objective needs a label for each of the {len(margins)} rows.")
        gradient, hessian = self._derivatives(margins, labels.columns.T.copy())
        curved = [each for each in current().gather(hessian.any(axis=0)) if each is not None]
        hessian = np.where(np.any(curved, axis=0), np.maximum(abs(hessian), _MIN_HESSIAN), 1)
        weight = labels.row_weights[:, None] if labels.row_weights.size else 1
        shape = np.shape(margin)
        return (gradient * weight).reshape(shape), (hessian * weight).reshape(shape)

    def _derivatives(self, margins: Array, targets: Array) -> tuple[Array, Array]:
        import torch

        def slope(values: Any, inputs: Any, create_graph: bool) -> Any:
            return torch.autograd.grad(
                values.sum(),
                inputs,
                retain_graph=True,
                create_graph=create_graph,
                materialize_grads=True,
            )[0]

        with torch.inference_mode(False), torch.enable_grad():
            inputs = torch.from_numpy(margins).requires_grad_()
            losses = self._loss_fn(inputs.squeeze(1), torch.from_numpy(targets).squeeze(1))
            if not torch.is_tensor(losses) or not losses.requires_grad:
                raise GradwoodError(
                    f"{self.__name__} must compute its loss from the margin, in PyTorch."
                )
            if losses.shape not in (margins.shape, margins.shape[:1]):
                raise GradwoodError(
                    f"{self.__name__} must return a loss for each of the {len(margins)} rows, and "
                    f"returned the shape {tuple(losses.shape)}. Use reduction='none'."
                )
            gradient = slope(losses, inputs, create_graph=True)
            hessian = np.zeros_like(margins)
            # Rows are independent, so one pass gives an output's second derivative in all of them.
            for k in range(margins.shape[1] if gradient.requires_grad else 0):
                hessian[:, k] = slope(gradient[:, k], inputs, create_graph=False)[:, k].numpy(
                    force=True
                )
        return gradient.numpy(force=True), hessian
