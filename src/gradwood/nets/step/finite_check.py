"""Whether updates have put NaN or Inf in the weights, beyond any that was there on purpose."""

from torch import Tensor
from torch.nn.parameter import is_lazy


class Baseline:
    """How much of each trained parameter was not finite at first: a mask, or a placeholder."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._counts = {parameter: _count(parameter) for parameter in _trained(parameters)}

    def replace(self, replacements: dict[Tensor, Tensor]) -> None:
        for old in replacements:
            self._counts.pop(old, None)
        self._counts |= Baseline(list(replacements.values()))._counts

    def spoiled(self) -> Tensor | None:
        """Return the first parameter that has more by now."""
        for parameter, counts in self._counts.items():
            if any(now > then for now, then in zip(_count(parameter), counts, strict=True)):
                return parameter
        return None


def first_with_nan(parameters: list[Tensor]) -> Tensor | None:
    return next((parameter for parameter in _trained(parameters) if _count(parameter)[0]), None)


def _trained(parameters: list[Tensor]) -> list[Tensor]:
    return [each for each in parameters if each.requires_grad and not is_lazy(each)]


def _count(parameter: Tensor) -> tuple[int, int]:
    """Return the numbers of NaNs, and of all values that are not finite."""
    values = parameter.detach().to_dense()
    if values.sum().isfinite():  # far quicker, and nearly always enough
        return 0, 0
    return int(values.isnan().sum()), int((~values.isfinite()).sum())
