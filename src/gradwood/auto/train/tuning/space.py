"""The tree settings that the search may try, as changes to a base.

A change names engine parameters, and two switches: "pairs" and "hide_categories".
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradwood.auto.model.derived.formula import Formula
from gradwood.auto.options.settings import SWITCHES, TrainSettings
from gradwood.auto.train.features.target_encoding import FEW_LEVELS, MAX_MEANS
from gradwood.auto.train.job import TrainingJob
from gradwood.auto.train.tuning.trials import TreeConfig
from gradwood.boost.params.table import PARAMETERS
from gradwood.runtime.counter_rng import key_for, uniforms

Change = Mapping[str, Any]

SHALLOWEST, DEEPEST = 3, 9
SHAPE_PARAMETERS = {"max_depth", "max_leaves", "grow_policy"}
RANDOM_CUTS = {"max_thresholds": 2}
#: Unlike one another, so that one suits any table, and several make a good average.
PORTFOLIO: tuple[Change, ...] = (
    # A deep tree spends its time on its many nodes' bins, so it gets fewer.
    {"max_depth": DEEPEST, "max_bin": 128, "pairs": True, **RANDOM_CUTS},
    {"max_bin": 128, "pairs": True, "hide_categories": True, **RANDOM_CUTS},
    {},
    {"max_depth": SHALLOWEST, "pairs": True},
    {"max_depth": SHALLOWEST, "hide_categories": True, **RANDOM_CUTS},
)
#: For folds too small to tell many apart.
SMALL_PORTFOLIO: tuple[Change, ...] = ({}, {"max_depth": 4, **RANDOM_CUTS})

_ROWS_PER_LEVEL = 30  # with fewer on average, splits on sets of levels only fit noise
_DRAWN: dict[str, Sequence[Any]] = {
    "max_depth": (2, 3, 4, 4, 5, 6, 7, 8, 10),
    "max_thresholds": (0, 0, 1, 2, 4, 16),
    "colsample_bynode": (0.1, 0.2, 0.4, 0.7, 1.0),
    "lambda": (0.1, 0.3, 1.0, 3.0, 10.0, 30.0),
    "min_child_weight": (0.01, 0.1, 0.1, 1.0, 5.0),
    "pairs": (True, True, False),
    "hide_categories": (True, False),
}


@dataclass(frozen=True)
class SearchSpace:
    """What the switches choose between: `formulas` or none, and `hideable` or `hidden`."""

    settings: TrainSettings
    formulas: Sequence[Formula]
    hideable: Sequence[int]
    hidden: Sequence[int]

    @classmethod
    def of(cls, job: TrainingJob, formulas: Sequence[Formula] = ()) -> "SearchSpace":
        """Target means can stand in for a category. They always do if its levels have few rows."""
        sizes = [len(feature.categories) for feature in job.encoding.schema.features]
        encoded = [i for i, n in enumerate(sizes) if n > FEW_LEVELS and job.settings.target_means]
        n_rows = job.validation.folds[0].training.total
        sparse = [index for index in encoded if n_rows < _ROWS_PER_LEVEL * sizes[index]]
        has_all_means = len(job.encoding.label.classes) <= MAX_MEANS
        return cls(job.settings, formulas, encoded, sparse if has_all_means else [])

    def base(self, parameters: Mapping[str, Any]) -> TreeConfig:
        switches = {"pairs": self.settings.pairs, "hide_categories": self.settings.hide_categories}
        return self.changed(TreeConfig(parameters, [], []), switches)

    def changed(self, config: TreeConfig, change: Change) -> TreeConfig:
        config = config.with_parameters({k: v for k, v in change.items() if k not in SWITCHES})
        if "pairs" in change:
            config = config._replace(pairs=list(self.formulas) if change["pairs"] else [])
        if "hide_categories" in change:
            hidden = self.hideable if change["hide_categories"] else self.hidden
            config = config._replace(hidden=list(hidden))
        return config

    def candidates(
        self, base: TreeConfig, changes: Iterable[Change], tried: Iterable[TreeConfig] = ()
    ) -> list[TreeConfig]:
        """Return the distinct, untried results of the changes. What the user has set is kept."""
        given = {name for name in SWITCHES if getattr(self.settings, name) is not None}
        given |= self.settings.parameters.keys()
        given |= {"max_depth", "max_bin"} if given & SHAPE_PARAMETERS else set()
        known, new = list(tried), []
        for change in changes:
            config = self.changed(base, {k: v for k, v in change.items() if k not in given})
            if all(self.difference(other, config) for other in known):
                known.append(config)
                new.append(config)
        return new

    def difference(self, base: TreeConfig, config: TreeConfig) -> dict[str, Any]:
        """Return the change that turns `base` into `config`."""
        old, new = self._as_change(base), self._as_change(config)
        defaults = {name: PARAMETERS[name].default for name in sorted(old.keys() ^ new.keys())}
        old, new = defaults | old, defaults | new
        return {name: new[name] for name in sorted(new) if new[name] != old[name]}

    def toggles(self, config: TreeConfig) -> list[Change]:
        """Return the changes that each turn one thing on or off."""
        now = self._as_change(config)
        cuts = {"max_thresholds": 0} if now.get("max_thresholds") else RANDOM_CUTS
        return [cuts, *({name: not now[name]} for name in SWITCHES)]

    def drawn(self, number: int) -> Change:
        """Return a random change. The same seed and number always give the same one."""
        draws = uniforms(key_for(self.settings.seed, "trial", number), np.arange(len(_DRAWN)))
        pairs = zip(_DRAWN.items(), draws, strict=True)
        return {name: values[int(draw * len(values))] for (name, values), draw in pairs}

    def _as_change(self, config: TreeConfig) -> dict[str, Any]:
        hides = list(config.hidden) != list(self.hidden)
        return {**config.parameters, "pairs": bool(config.pairs), "hide_categories": hides}
