"""`Trainer.params`: a list in which assigning to an item replaces that parameter everywhere."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from torch import Tensor
from torch.nn import Parameter

from gradwood.runtime.errors import GradwoodError, suggest

#: Maps each old parameter to its replacement.
Replacements = dict[Tensor, Tensor]


class ParameterList(list[Tensor]):
    """An item is chosen by its index, a slice or its name."""

    def __init__(
        self,
        parameters: list[Tensor],
        named: Callable[[], Mapping[str, Any]],
        replace: Callable[[Replacements], None],
    ) -> None:
        super().__init__(parameters)
        self._named, self._replace = named, replace

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self._index_of(key) if isinstance(key, str) else key)

    def __setitem__(self, key: Any, value: Any) -> None:
        olds, news = (self[key], list(value)) if isinstance(key, slice) else ([self[key]], [value])
        if len(olds) != len(news):
            self._refuse()
        pairs = zip(olds, news, strict=True)
        replacements = {old: _as_replacement(old, new) for old, new in pairs if new is not old}
        after = [replacements.get(p, p) for p in self]
        if len(set(after)) < len(after):
            raise GradwoodError("That tensor is one of the parameters already. Assign a clone.")
        if replacements:
            self._replace(replacements)
            super().__setitem__(slice(None), after)

    def _index_of(self, name: str) -> int:
        indices = {id(tensor): index for index, tensor in enumerate(self)}
        known = {key: indices[id(p)] for key, p in self._named().items() if id(p) in indices}
        if name not in known:
            raise GradwoodError(f"There is no parameter {name!r}.{suggest(name, map(str, known))}")
        return known[name]

    def _refuse(self, *_: Any) -> NoReturn:
        raise GradwoodError(
            "A Trainer's parameters can be replaced one for one, but not added or removed. "
            "Build a new Trainer, or take a copy with list(trainer.params)."
        )

    append = extend = insert = pop = remove = clear = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # a copy belongs to no Trainer


def _as_replacement(old: Tensor, new: Any) -> Tensor:
    """Return `new` itself if it can be trained as `old` was, or else a tensor that shares it."""
    if not isinstance(new, Tensor):
        raise GradwoodError(f"A parameter must be a tensor, not a {type(new).__name__}.")
    is_fit = isinstance(new, Parameter) or (new.requires_grad and not isinstance(old, Parameter))
    if is_fit and new.is_leaf and new.device == old.device:
        return new
    values = new.detach().to(old.device, old.dtype)
    trained = old.requires_grad or new.requires_grad
    if isinstance(old, Parameter):
        return Parameter(values, trained)
    return values.requires_grad_(trained)
