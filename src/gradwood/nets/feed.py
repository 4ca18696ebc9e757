"""Drawing an epoch's batches, so that a resumed run draws the very same ones."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from gradwood.nets import randomness
from gradwood.runtime.errors import GradwoodError


class Feed:
    """Calls `batch_fn` once an epoch, and knows how to get back to the middle of one."""

    def __init__(
        self, batch_fn: Callable[[], Iterable[Any]], device: torch.device, resumable: bool
    ) -> None:
        self._batch_fn = batch_fn
        self._device = device
        self._should_warn = resumable
        self._random_at_start: randomness.RandomState | None = None
        self._loader: Callable[[], Any] = lambda: None
        self._loader_state: Any = None  # from a checkpoint, until there is a loader to take it

    def open(self, done: int) -> tuple[Iterator[Any], int | None]:
        """Return the epoch's batches after the first `done`, and their number, if it is known."""
        random_now = randomness.get_state(self._device)
        if done and self._random_at_start is not None:
            randomness.set_state(self._random_at_start, self._device)
        else:
            self._random_at_start = random_now
        loader = self._batch_fn()
        if isinstance(loader, Iterator) and loader is self._loader() and not _has_state(loader):
            warnings.warn(
                "batch_fn returned the iterator that the last epoch used up. "
                "Make it build a new one each time.",
                stacklevel=2,
            )
        self._loader = lambda: loader
        self._check(loader)
        state, self._loader_state = self._loader_state, None
        restored = state is not None and _has_state(loader)
        if restored:
            loader.load_state_dict(state)  # type: ignore[attr-defined]
        batches = iter(loader)
        if done:
            if not restored and (found := sum(1 for _ in islice(batches, done))) < done:
                raise GradwoodError(
                    f"The checkpoint was taken after {done} batches of an epoch, but batch_fn "
                    f"now gives {found}. Resume with the same data and batch size."
                )
            randomness.set_state(random_now, self._device)
        return batches, _length(loader)

    def release(self) -> None:
        """End the epoch. A loader's state matters to the next one only if the loader lives on."""
        loader = self._loader()
        try:
            self._loader = weakref.ref(loader)
        except TypeError:  # built-in containers and iterators, and classes with slots
            if not isinstance(loader, Iterator) and not _has_state(loader):
                self._loader = lambda: None

    def _check(self, loader: Any) -> None:
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise GradwoodError(
                f"batch_fn returned a {type(loader).__name__}. Make it return an iterable of "
                "batches, as `lambda: loader` does."
            )
        if self._should_warn and (cause := _hidden_state(loader)):
            self._should_warn = False
            warnings.warn(
                f"A resumed run won't see the same batches as an unbroken one: {cause}, which a "
                "checkpoint can't save. Leave that option out, or use a loader with a state_dict.",
                stacklevel=3,
            )

    def state_dict(self) -> dict[str, Any]:
        loader = self._loader()
        return {
            "random": randomness.get_state(self._device),
            "random_at_start": self._random_at_start,
            "loader": loader.state_dict() if _has_state(loader) else self._loader_state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        randomness.set_state(state["random"], self._device)
        self._random_at_start, self._loader_state = state["random_at_start"], state["loader"]


def _has_state(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:  # also from a DataLoader over a stream
        return None


def _hidden_state(loader: Any) -> str | None:
    """Name what is known to make a loader's batches depend on more than the global streams."""
    if not isinstance(loader, DataLoader) or _has_state(loader):
        return None
    if loader.persistent_workers:
        return "the DataLoader has persistent_workers"
    if not getattr(loader, "in_order", True):
        return "the DataLoader has in_order=False"
    owners = (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    generators = (getattr(owner, "generator", None) for owner in owners)
    if any(each is not None and each is not torch.default_generator for each in generators):
        return "the DataLoader draws from a generator of its own"
    return None
