"""The arguments of one `fit` call or `gradwood train` command."""

import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

from gradwood.auto.options.reading import Names, Reading
from gradwood.auto.options.threshold import parse_threshold
from gradwood.loop.callback import Callback, require_at_least
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.runtime.files import StrPath

#: What None stands for in these options, unless `like` says otherwise.
DEFAULTS: dict[str, Any] = {"model": "trees", "effort": "normal", "refit": True, "seed": 0}


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The values as the user gave them. `fit` has the defaults, and `read_settings` parses them."""

    table: Any
    target: Any
    task: str | None
    positive: Any
    valid: Any
    drop: Names
    categorical: Names
    text: Names
    weight: str | None
    query: str | None
    exposure: str | None
    event: str | None
    split_by: str | None
    time: str | None
    series: Names
    metric: str | None
    threshold: float | str | None
    like: Any
    model: str | None
    effort: str | None
    refit: bool | None
    time_limit: float | None
    set: Mapping[str, Any] | None
    device: str | None
    threads: int | None
    seed: int | None
    out: StrPath | None
    report: StrPath | None
    held_out: StrPath | None
    memory_limit: int | str | None
    scratch: StrPath | None
    checkpoint: StrPath | None
    checkpoint_every: float | None
    resume: bool
    callbacks: Iterable[Callback]
    reading: Reading
    columns: Sequence[str] | None = None  # the only ones to learn from, as `like` has them

    def __post_init__(self) -> None:
        for name in "drop", "categorical", "text", "series":
            if getattr(self, name) is None:  # as for the options that name one column
                object.__setattr__(self, name, ())
        if isinstance(self.target, Sized) and not isinstance(self.target, str | tuple):
            raise GradwoodError(
                "target is the name of one of the table's columns. For X and y, use "
                "gradwood.GradwoodClassifier or GradwoodRegressor."
            )
        if self.valid is not None and (self.split_by is not None or self.time is not None):
            rival = Option("time" if self.split_by is None else "split_by")
            advice = " both choose the held-out rows. Use one or the other."
            raise GradwoodError(Option("valid"), " and ", rival, advice)
        if self.series and self.time is None:
            raise GradwoodError(Option("series"), " needs ", Option("time"), ", which orders each.")
        if self.threshold is not None:
            parse_threshold(self.threshold)
        if self.scratch is not None and not os.path.isdir(self.scratch):
            cause = f"There is no folder {os.fspath(self.scratch)} for "
            raise GradwoodError(cause, Option("scratch"), ". Create it.")
        require_at_least(0, checkpoint_every=self.checkpoint_every)

    def with_defaults(self) -> "FitOptions":
        return replace(self, **{k: it for k, it in DEFAULTS.items() if getattr(self, k) is None})

    @property
    def splits_at_random(self) -> bool:
        return self.valid is None and self.time is None
