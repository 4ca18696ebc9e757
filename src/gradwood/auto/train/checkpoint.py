"""The checkpoint of a `fit`: one file with the run's identity, and the state of each stage."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from gradwood.auto.options.log import note
from gradwood.auto.train.identity import VERSION_KEY
from gradwood.boost.params.identity import differences
from gradwood.loop import Callback, CallbackContext
from gradwood.loop.files.state_file import read_state, write_state
from gradwood.loop.runner import State
from gradwood.runtime import workers
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.runtime.files import locked, remove_partials, stamp
from gradwood.runtime.naming import existing_names, free_name

T = TypeVar("T")

_KIND = "fit"
# Unless told an interval: this often, while that takes no more than this share of the time.
_SECONDS, _SHARE_OF_TIME = 5.0, 0.02


class Checkpoints:
    """Every worker has the states, and rank 0 has the file. With no `path`, nothing is kept.

    Another run's file is never replaced: this run then takes a free name beside it.
    """

    def __init__(self, path: Path | None, every_seconds: float | None) -> None:
        self.path = self._wanted = path
        self._every_seconds = every_seconds
        self._group = workers.current()  # a stage may be trained alone, on every worker
        self._identity: Mapping[str, str] = {}
        self._stages: dict[str, Any] = {}
        self._due_at = monotonic() + (_SECONDS if every_seconds is None else every_seconds)
        self._stamp: object = None  # of the file, as this run last read or wrote it
        self._asked_at = 0.0  # when the work of the latest write began
        self.has_failed = False

    def newest_identity(self) -> Mapping[str, str]:
        """Return the identity of the newest checkpoint, or else nothing."""
        for path in self._candidates():
            with suppress(GradwoodError):
                return _read(path)[0]
        return {}

    def open(self, identity: Mapping[str, str], resume: bool, auto_resume: bool) -> None:
        """Load this run's newest file. If there are only other runs' files, `resume` fails.

        Without `resume`, this run's file is still loaded if `auto_resume` allows.
        """
        self._identity = identity
        self._stages = self._group.on_first(lambda: self._load(resume, auto_resume))

    def _candidates(self) -> list[Path]:
        """Return the files that may be checkpoints, newest first."""
        if (wanted := self._wanted) is None:
            return []
        old = wanted.with_name(f"{wanted.name}.old")  # where version 1 moved another job's
        stamps = {path: stamp(path) for path in (*existing_names(wanted), old) if path.is_file()}
        dated = [(stamped[-1], path) for path, stamped in stamps.items() if stamped]
        return [path for _, path in sorted(dated, reverse=True)]

    def _load(self, resume: bool, auto_resume: bool) -> dict[str, Any]:
        assert self._wanted is not None
        reasons: list[GradwoodError] = []
        remove_partials(self._wanted)
        for path in self._candidates():
            before = stamp(path)
            try:
                stages = self._matching_stages(path)
            except GradwoodError as error:
                reasons.append(error)
                continue
            if resume or auto_resume:
                remove_partials(path)
                self.path, self._stamp = path, before
                note([f"Resuming from {path}{_progress(stages)}."])
                return stages
            unfinished = f"{path} holds an unfinished run, which resume=True would carry on."
            reasons.insert(0, GradwoodError(unfinished))
        if reasons and resume:
            advice = " Leave out ", Option("resume", True), " to start afresh."
            raise GradwoodError("Can't resume. ", reasons[0], *advice)
        if reasons:
            note([f"Starting afresh. {reasons[0].spelled(Option.as_flag)} That file is kept."])
        elif resume:
            note([f"There is no checkpoint at {self._wanted}, so training starts afresh."])
        return {}

    def _matching_stages(self, path: Path) -> dict[str, Any]:
        identity, stages = _read(path)
        if identity.get(VERSION_KEY, "1") < self._identity.get(VERSION_KEY, "1"):
            raise GradwoodError(
                f"{path} is of an earlier version. With ",
                Option("resume", True),
                ", the command that began it finishes it, under that version's defaults.",
            )
        for name in differences(self._identity, identity):
            before, now = identity.get(name, "unset"), self._identity.get(name, "unset")
            reason = f"{path} is of another run: {name} was {before}, and is now {now}."
            if VERSION_KEY not in identity and name.startswith(("column ", "the data's")):
                reason += (
                    " If the table is the same, gradwood 0.1 read it another way, and only "
                    "that version can finish the run."
                )
            raise GradwoodError(reason)
        return stages

    def state(self, stage: str) -> Any:
        """Return what a stage's loop resumes from, if anything."""
        return self._stages.get(stage)

    def cached(self, stage: str, compute: Callable[[], T]) -> T:
        """Return plain values that are computed once, and then come with the checkpoint."""
        if stage not in self._stages:
            self._stages[stage] = compute()
        return self._stages[stage]

    def savers(self, stage: str) -> list[Callback]:
        """Return the callback that saves the state of a stage's loop, if this worker does."""
        return [] if self.path is None or self._group.rank else [_Saver(self, stage)]

    def is_due(self, finished: bool = False) -> bool:
        """Return whether to write now. Once there is a file, a finished stage is always due."""
        self._asked_at = monotonic()
        return self._asked_at >= self._due_at or (finished and self._stamp is not None)

    def write(self, stage: str, state: State) -> None:
        """Write the file. A failure is no reason to stop training."""
        assert self.path is not None and self._wanted is not None
        self._stages[stage] = state
        try:
            with ExitStack() as stack:
                if not self._owns_file(self.path):
                    stack.enter_context(locked(self._wanted.parent))
                    self.path = free_name(self._wanted)
                    if self.path != self._wanted and not self.has_failed:
                        note([f"{self._wanted} is another run's, so this one's is {self.path}."])
                remove_partials(self.path)
                content = {"kind": _KIND, "job": self._identity, "stages": self._stages}
                write_state(self.path, content)
                self._stamp = stamp(self.path)
            self.has_failed = False
        except OSError as error:
            if not self.has_failed:
                cause = f"Could not write the checkpoint {self.path}: {error.strerror or error}."
                warnings.warn(f"{cause} Training goes on, and will try again.", stacklevel=1)
            self.has_failed = True
        now, wait = monotonic(), self._every_seconds
        if wait is None:
            wait = max(_SECONDS, (now - self._asked_at) / _SHARE_OF_TIME)
        self._due_at = now + wait

    def remove(self) -> None:
        """Remove this run's file, now that its model is safe."""
        if self.path is not None and self._owns_file(self.path):
            with suppress(OSError):
                self.path.unlink()

    def _owns_file(self, path: Path) -> bool:
        return self._stamp is not None and stamp(path) == self._stamp


class _Saver(Callback):
    def __init__(self, checkpoints: Checkpoints, stage: str) -> None:
        self._checkpoints, self._stage = checkpoints, stage

    def on_train_begin(self, context: CallbackContext) -> None:
        run, checkpoints = context.run, self._checkpoints

        def save_last(state: State) -> None:
            checkpoints.write(self._stage, {**state, "finished": not run.interrupted})
            if run.interrupted and not checkpoints.has_failed:
                note([f"Wrote the checkpoint {checkpoints.path}. --resume carries on from it."])

        if not run.finished:
            run.save(save_last, at_end=lambda: checkpoints.is_due(finished=True) or run.interrupted)

    def on_step_end(self, context: CallbackContext) -> None:
        if context.steps_per_epoch != 1:  # or else the epoch's end follows at once
            self.on_epoch_end(context)

    def on_epoch_end(self, context: CallbackContext) -> None:
        if self._checkpoints.is_due():
            context.run.save(partial(self._checkpoints.write, self._stage))


def _read(path: Path) -> tuple[dict[str, str], dict[str, Any]]:
    state = read_state(path)
    identity, stages = state.get("job"), state.get("stages")
    if state.get("kind") != _KIND or not (isinstance(identity, dict) and isinstance(stages, dict)):
        raise GradwoodError(f"{path} is not a checkpoint of gradwood train or gw.fit.")
    return identity, stages


def _progress(stages: Mapping[str, Any]) -> str:
    units = {"net refit": "the refitted net's epoch", "net": "the net's epoch"}
    for stage, unit in (units | {"refit": "the refit's round", "trees": "round"}).items():
        with suppress(KeyError, TypeError):
            return f", after {unit} {stages[stage]['position']['epoch']:,}"
    return ""
