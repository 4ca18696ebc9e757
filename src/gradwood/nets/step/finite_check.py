"""Whether updates have put NaN or Inf in the weights, beyond any that was there on purpose."""

from torch import Tensor
from torch.nn.parameter import is_lazy


class NonFiniteCounts:
    """Each trained parameter's initial count of non-finite values, such as a mask's."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._counts = {parameter: _count(parameter) for parameter in _trained(parameters)}

    def replace(self, replacements: dict[Tensor, Tensor]) -> None:
        for old in replacements:
            self._counts.pop(old, None)
        self._counts |= NonFiniteCounts(list(replacements.values()))._counts

    def first_increased(self) -> Tensor | None:
        """Return the first parameter that now has more non-finite values."""
        for parameter, counts in self._counts.items():
            if any(now > then for now, then in zip(_count(parameter), counts, strict=True)):
                return parameter
        return None


def first_with_nan(parameters: list[Tensor]) -> Tensor | None:
    return next((parameter for parameter in _trained(parameters) if _count(parameter)[0]), None)


def _trained(parameters: list[Tensor]) -> list[Tensor]:
    return [p for p in parameters if p.requires_grad and not is_lazy(p)]


def _count(parameter: Tensor) -> tuple[int, int]:
    """Return the numbers of NaNs, and of all values that are not finite."""
    values = parameter.detach().to_dense()
    if values.sum().isfinite():  # far quicker, and nearly always enough
        return 0, 0
    return int(values.isnan().sum()), int((~values.isfinite()).sum())
