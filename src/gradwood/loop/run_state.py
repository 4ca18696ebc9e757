"""The state of a run that callbacks can see and act on."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from gradwood.loop.files.checkpoint_names import CheckpointFiles
from gradwood.loop.history import MetricsTracker
from gradwood.loop.trainable import Trainable

#: Where a checkpoint goes: a file, or a function that takes the state.
Destination = Path | Callable[[dict[str, Any]], None]


class ResumePoint(NamedTuple):
    """The checkpoint that a run resumed from."""

    path: Path | None  # None for a state that was passed in memory
    written: int
    ended: bool  # the run that wrote it trained no further


class Run:
    """`context.run`. Users' callbacks may use `model`, `history`, `log_interval` and `save`."""

    def __init__(self, model: Trainable, history: MetricsTracker, log_interval: int) -> None:
        self.model = model
        self.history = history
        self.log_interval = log_interval
        self.resumed_from: ResumePoint | None = None
        self.is_fork = False  # it resumed, but must not overwrite the original run's files
        self.files: dict[Path, CheckpointFiles] = {}  # by folder, for its Checkpoints to share
        self.finished = False  # it was resumed from a finished state, and trains no further
        self.interrupted = False  # by a signal, to any worker
        self._due: list[Destination] = []
        self._due_at_end: dict[Destination, Callable[[], bool]] = {}

    def continues(self, history: MetricsTracker | None) -> bool:
        """Say whether this is a further call on the trainer that filled `history`."""
        return self.history is history and self.history.steps > 0 and self.resumed_from is None

    def save(self, path: Destination, *, at_end: bool | Callable[[], bool] = False) -> None:
        """Write a checkpoint once every callback has seen this step's or epoch's end.

        With `at_end`, write it when the run finishes, stops or is interrupted; a function is
        asked then whether it is still wanted.
        """
        if at_end:
            self._due_at_end[path] = at_end if callable(at_end) else lambda: True
        else:
            self._due.append(path)
