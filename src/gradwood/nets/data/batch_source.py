"""Drawing an epoch's batches, so that a resumed run draws the very same ones."""

import inspect
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import GeneratorType
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from gradwood.loop.pytorch import randomness
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import current

_SEQUENCE_ITERATORS: tuple[type, ...] = type(iter([])), type(iter(()))


class ExhaustionCheck:
    """Notices when an iterator of batches is exhausted, over all the calls on one Trainer."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._gave_batches = self._is_suspect = False

    def open(self, source: Any) -> None:
        """An empty list is deliberate. Any other source that turns up empty is suspect."""
        if isinstance(source, Iterator):
            self._is_suspect = self._gave_batches or not _is_unstarted(source)
        else:
            self._is_suspect = self._gave_batches and _length(source) != 0

    def close(self, gave_batches: bool, *, together: bool = True) -> None:
        """With `together`, every worker calls this, and says whether any of them had a batch."""
        if gave_batches:
            self._gave_batches = True
        elif any(current().gather(self._is_suspect) if together else [self._is_suspect]):
            raise GradwoodError(
                f"{self._name} gave no batches, because its iterator has been used up. Give a "
                "list or a DataLoader, or build a new iterator each time. For no batches, give []."
            )


class BatchSource:
    """Calls `batch_fn` once an epoch, and knows how to get back to the middle of one."""

    def __init__(
        self,
        batch_fn: Callable[[], Iterable[Any]],
        exhaustion: ExhaustionCheck,
        device: torch.device,
        resumable: bool,
    ) -> None:
        self._batch_fn = batch_fn
        self._exhaustion = exhaustion
        self._device = device
        self._should_warn = resumable
        self._random_at_start: randomness.RandomState | None = None
        self._loader: Callable[[], Any] = lambda: None
        self._loader_state: Any = None  # from a checkpoint, until there is a loader to take it
        self._generators: list[torch.Generator] = []  # of the loader
        self._generators_at_start: list[torch.Tensor] = []
        self._generator_states: list[torch.Tensor] = []  # from a checkpoint, until they are taken
        self._drawn = 0  # this epoch, by this worker
        self._length: int | None = None
        self._resharded: list[dict[str, Any]] = []  # a checkpoint's, from a group of another size

    def open(self, epoch: int, done: int) -> tuple[Iterator[Any], int | None]:
        """Return this worker's batches after `done` steps, and their number, if it is known."""
        random_now = randomness.get_state(self._device)
        if done and self._random_at_start is not None:
            randomness.set_state(self._random_at_start, self._device)
        else:
            self._random_at_start = random_now
        states, self._generator_states = self._generator_states, []
        if states and not done:
            # batch_fn may seed them again, so they must be as they were before it is called.
            _set_states(_generators(self._batch_fn()), states)
            randomness.set_state(random_now, self._device)
        loader = self._batch_fn()
        self._generators = _generators(loader)
        if done:
            _set_states(self._generators, self._generators_at_start)
        self._generators_at_start = [rng.get_state() for rng in self._generators]
        self._exhaustion.open(loader)
        self._loader = lambda: loader
        self._check(loader)
        for sampler in _samplers(loader):
            if isinstance(sampler, DistributedSampler):  # or every epoch has the same order
                sampler.set_epoch(epoch)
        state, self._loader_state = self._loader_state, None
        restored = state is not None and _has_state(loader)
        if restored:
            loader.load_state_dict(state)  # type: ignore[attr-defined]
        batches, self._length = iter(loader), _length(loader)
        resharded, self._resharded = self._resharded, []
        if done:
            skipped = self._batches_to_skip(resharded) if resharded else self._drawn
            n_drawn = skipped if restored else sum(1 for _ in islice(batches, skipped))
            if n_drawn < skipped and not resharded:
                raise GradwoodError(
                    f"The checkpoint was taken after {skipped} batches of an epoch, but batch_fn "
                    f"now gives {n_drawn}. Resume with the same data and batch size."
                )
            self._drawn = n_drawn
            randomness.set_state(random_now, self._device)
        else:
            self._drawn = 0
        left = None if self._length is None else max(self._length - self._drawn, 0)
        return self._counted(batches), left

    def _batches_to_skip(self, resharded: list[dict[str, Any]]) -> int:
        """Return how many batches take this worker as far through the epoch as they had come."""
        drawn = sum(state["drawn"] for state in resharded)
        lengths = [state["length"] for state in resharded]
        if self._length is None or None in lengths or not any(lengths):
            return int(drawn // current().size)
        return int(drawn * self._length // sum(lengths))

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self._drawn += 1
            yield batch

    def release(self, had_steps: bool) -> None:
        """End the epoch. A loader's state matters to the next one only if the loader lives on."""
        self._exhaustion.close(had_steps)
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

    def state_dict(self) -> list[dict[str, Any]]:
        """Return every worker's state. All of them call this."""
        loader = self._loader()
        state = {
            "random": randomness.get_state(self._device),
            "random_at_start": self._random_at_start,
            "generators": self._generator_states or [rng.get_state() for rng in self._generators],
            "generators_at_start": self._generators_at_start,
            "drawn": self._drawn,
            "length": self._length,
            "loader": loader.state_dict() if _has_state(loader) else self._loader_state,
        }
        return current().gather(state)

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        workers = current()
        if workers.rank < len(states):  # a new rank keeps the random state that it has
            state = states[workers.rank]
            randomness.set_state(state["random"], self._device)
            self._random_at_start = state["random_at_start"]
        if len(states) == workers.size:
            self._drawn, self._loader_state = state["drawn"], state["loader"]
            self._generator_states = state.get("generators", [])
            self._generators_at_start = state.get("generators_at_start", [])
        else:
            self._resharded = states


def _is_unstarted(iterator: Iterator[Any]) -> bool:
    """Only a generator or a sequence's iterator shows it. Any other may have been used."""
    if isinstance(iterator, GeneratorType):
        return inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED
    return isinstance(iterator, _SEQUENCE_ITERATORS) and iterator.__reduce__()[2:] == (0,)


def _has_state(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _samplers(loader: Any) -> tuple[Any, ...]:
    if not isinstance(loader, DataLoader):
        return ()
    return loader.sampler, getattr(loader.batch_sampler, "sampler", None)


def _generators(loader: Any) -> list[torch.Generator]:
    """Return a DataLoader's random generators, unless it saves them itself."""
    if not isinstance(loader, DataLoader) or _has_state(loader):
        return []
    holders = (loader, *_samplers(loader))
    rngs = dict.fromkeys(getattr(holder, "generator", None) for holder in holders)
    rngs.pop(torch.default_generator, None)
    return [rng for rng in rngs if isinstance(rng, torch.Generator)]


def _set_states(generators: list[torch.Generator], states: list[torch.Tensor]) -> None:
    for generator, state in zip(generators, states, strict=False):
        generator.set_state(state)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:  # also from a DataLoader over a stream
        return None


def _hidden_state(loader: Any) -> str | None:
    """Name what is known to make a loader's batches depend on more than a checkpoint holds."""
    if not isinstance(loader, DataLoader) or _has_state(loader):
        return None
    if loader.persistent_workers:
        return "the DataLoader has persistent_workers"
    if not getattr(loader, "in_order", True):
        return "the DataLoader has in_order=False"
    return None
