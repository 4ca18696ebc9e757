"""How a round's gradients change the model: by new trees, revised trees, or linear weights.

A booster belongs to one training matrix, and holds the buffers for training on it.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gradwood.boost.data.bin_cache import categorical_flags
from gradwood.boost.data.dataset import Dataset
from gradwood.boost.data.match_columns import wrong_width
from gradwood.boost.engine import dart, gblinear
from gradwood.boost.engine.ensemble import STALE, Ensemble, MatrixCache
from gradwood.boost.engine.growth_settings import growth_settings, revising_steps
from gradwood.boost.engine.refresh_prune import prune, reachable_leaves, refresh
from gradwood.boost.params.resolved import Configuration
from gradwood.debug.boosting import RoundWatcher
from gradwood.matrix.forms import Matrix, is_sparse, to_host
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import Workers, current
from gradwood.trees.binning.binned_matrix import BinnedMatrix
from gradwood.trees.cuda import require_gpu
from gradwood.trees.grow.grower import Grower
from gradwood.trees.predict.midpoints import with_midpoints
from gradwood.trees.tree import Tree


class Booster(ABC):
    """Made for one configuration and one revision of the matrix, from the booster before it."""

    gradients: Array  # (n_outputs, n_rows, 2) float32, filled before each step
    #: Whether `step` itself raises on gradients that are not finite, at no extra cost.
    checks_gradients = False

    def __init__(
        self, ensemble: Ensemble, cache: MatrixCache, data: Dataset, configuration: Configuration
    ) -> None:
        self.configuration, self.revision = configuration, data.revision
        self.group = _group()
        self._given_x = cache.features.x
        self._prepare(ensemble, cache, data)

    @cached_property
    def x(self) -> Matrix:
        return to_host(self._given_x)

    @abstractmethod
    def _prepare(self, ensemble: Ensemble, cache: MatrixCache, data: Dataset) -> None: ...

    def margins(self, ensemble: Ensemble, cache: MatrixCache) -> Array:
        """Return the (n_outputs, n_rows) margins that this round's gradients are taken at."""
        return ensemble.margins(cache, self.configuration.threads)

    @abstractmethod
    def step(self, ensemble: Ensemble, cache: MatrixCache, watcher: RoundWatcher | None) -> None:
        """Add a round to the model, or raise and leave the model as it was."""

    def step_alone(self, ensemble: Ensemble, cache: MatrixCache) -> bool:
        """Add a round with the objective's gradients, if that needs nothing from the caller."""
        return False


def booster_for(
    ensemble: Ensemble, cache: MatrixCache, data: Dataset, configuration: Configuration
) -> Booster:
    """Return the matrix's booster, made anew if the parameters, matrix or workers have changed."""
    booster = cache.booster
    wanted = configuration, data.revision, _group()
    if booster and (booster.configuration, booster.revision, booster.group) == wanted:
        return booster
    _check_trainable(ensemble, data)
    kind: type[Booster] = TreeBooster
    if configuration.linear:
        kind = LinearBooster
    elif configuration.values["process_type"] == "update":
        kind = RevisingBooster
    elif configuration.on_gpu:
        require_gpu()
        from gradwood.boost.engine.cuda import DeviceBooster

        kind = DeviceBooster
    booster = cache.booster = kind(ensemble, cache, data, configuration)
    return booster


def _group() -> Workers | None:
    return workers if (workers := current()).size > 1 else None


def _check_trainable(ensemble: Ensemble, data: Dataset) -> None:
    model, x, weights = ensemble.model, data.features.x, data.labels.weights
    # A sparse file shows only the columns that it uses.
    if x.shape[1] != model.n_features and not is_sparse(x):
        raise wrong_width(model, x.shape[1])
    weighs = x.shape[0] and (weights is None or weights.any())
    start = model.n_rounds, model.base_score.tobytes()
    rows, weighing, starts = zip(*current().gather((x.shape[0], weighs, start)), strict=True)
    if not any(rows):
        raise GradwoodError("The training data has 0 rows. Training needs at least one.")
    if not any(weighing):
        raise GradwoodError("Sample weights must contain at least one non-zero value.")
    if len(set(starts)) > 1:
        raise GradwoodError("The workers start from different models. Give all of them the same.")


class _WithTrees(Booster):
    def _prepare(self, ensemble: Ensemble, cache: MatrixCache, data: Dataset) -> None:
        self._settings = growth_settings(self.configuration, ensemble.model, data)
        self._revisers = revising_steps(self.configuration)

    def _revised(self, tree: Tree, output: int) -> Tree:
        configuration = self.configuration
        for reviser in self._revisers:
            if reviser == "prune":
                tree = prune(tree, self._settings)
            else:
                own = self.gradients[output : output + tree.values.shape[1]]
                leaves = configuration.values["refresh_leaf"]
                tree = refresh(tree, self.x, own, self._settings, leaves, configuration.threads)
        return tree


class TreeBooster(_WithTrees):
    """gbtree and dart: new trees for each output, or with vector leaves for all at once."""

    checks_gradients = True
    _bins_class: type[Any] = BinnedMatrix
    _grower_class: type[Any] = Grower
    _grower: Grower

    def _prepare(self, ensemble: Ensemble, cache: MatrixCache, data: Dataset) -> None:
        super()._prepare(ensemble, cache, data)
        values, threads = self.configuration.values, self.configuration.threads
        n_outputs = ensemble.model.n_outputs
        vector_leaves = values["multi_strategy"] == "multi_output_tree" and n_outputs > 1
        binned = data.bins.binned(
            cache.features, data.labels, values["max_bin"], threads, self._bins_class
        )
        self._built_for = (binned, n_outputs, vector_leaves, threads)
        before, cache.booster = cache.booster, None
        if isinstance(before, TreeBooster) and self._can_take_over(before):
            self._grower = before._grower
        else:
            del before  # its buffers go before the new ones come
            self._grower = self._grower_class(*self._built_for)
            if cache.rounds != STALE:
                self._grower.margin[...] = cache.margin
            cache.margin = self._grower.margin
        self.gradients = self._grower.gradients
        self._grown = range(1 if vector_leaves else n_outputs)
        self._copies = range(values["num_parallel_tree"])
        self._exact = values["tree_method"] == "exact" or "grow_colmaker" in values["updater"]
        self._outputs = [output for output in self._grown for _ in self._copies]

    def _can_take_over(self, before: "TreeBooster") -> bool:
        (binned, *shape), (old_binned, *old_shape) = self._built_for, before._built_for
        return binned is old_binned and shape == old_shape and self.group is before.group

    def _dropped(self, ensemble: Ensemble) -> list[int]:
        if not self.configuration.drops:
            return []
        return dart.dropped_trees(ensemble.model, self.configuration.values)

    def margins(self, ensemble: Ensemble, cache: MatrixCache) -> Array:
        threads = self.configuration.threads
        if not (dropped := self._dropped(ensemble)):
            return ensemble.margins(cache, threads)
        margin = _like(cache.margin)
        ensemble.restart(cache, margin)
        kept = dart.without(ensemble.model, dropped)
        ensemble.add_trees(kept, self._given_x, margin, 0, threads)
        return margin

    def step(self, ensemble: Ensemble, cache: MatrixCache, watcher: RoundWatcher | None) -> None:
        model, values = ensemble.model, self.configuration.values
        number, seed, dropped = model.n_rounds, values["seed"], self._dropped(ensemble)
        # The grower knows each row's leaf, so it updates the cache for far less than a walk.
        in_place = cache.rounds == number and not dropped and not self._revisers
        if in_place:
            cache.rounds = STALE
        keys = [[key_for(seed, number, k, copy) for copy in self._copies] for k in self._grown]
        trees = self._grower.grow_round(self._settings, keys, in_place)
        if self._exact:
            trees = [with_midpoints(tree, self.x, self.configuration.threads) for tree in trees]
        if self._revisers:
            trees = list(map(self._revised, trees, self._outputs))
        if watcher:
            _show_leaves(watcher, trees)
        scale = 1.0
        if dropped:
            assert model.tree_scales is not None
            ensemble.changed()
            model.tree_scales, scale = dart.rescale(model.tree_scales, dropped, values)
        model.n_parallel_trees = values["num_parallel_tree"]
        ensemble.append_round(trees, self._outputs, scale)
        if in_place:
            cache.rounds = number + 1


def _like(margin: Array, *more_axes: int) -> Array:
    return scratch.zeros((*margin.shape, *more_axes), np.float32, rewritten=True)


def _show_leaves(watcher: RoundWatcher, trees: list[Tree]) -> None:
    for tree in trees:
        leaves = tree.values[reachable_leaves(tree)]
        watcher.leaf_values(leaves[:, 0] if leaves.shape[1] == 1 else leaves)


class RevisingBooster(_WithTrees):
    """process_type="update": the model starts over, and takes back a revised round at a time."""

    def _prepare(self, ensemble: Ensemble, cache: MatrixCache, data: Dataset) -> None:
        super()._prepare(ensemble, cache, data)
        self.gradients = _like(cache.margin, 2)

    def margins(self, ensemble: Ensemble, cache: MatrixCache) -> Array:
        if ensemble.original is not None:
            return super().margins(ensemble, cache)
        margin = _like(cache.margin)  # the model keeps its trees until a round succeeds
        ensemble.restart(cache, margin)
        return margin

    def step(self, ensemble: Ensemble, cache: MatrixCache, watcher: RoundWatcher | None) -> None:
        original = ensemble.original or replace(ensemble.model)
        number = ensemble.model.n_rounds if ensemble.original else 0
        if number >= original.n_rounds:
            raise GradwoodError(
                f"No more trees are left to update: the model had {original.n_rounds} rounds. "
                "With process_type='update', start from a trained model and run no more than that."
            )
        begin, end = original.round_bounds[number : number + 2]
        outputs = original.tree_outputs[begin:end]
        trees = list(map(self._revised, original.trees[begin:end], outputs))
        if watcher:
            _show_leaves(watcher, trees)
        if ensemble.original is None:
            ensemble.original = original
            ensemble.keep_rounds(0)
        ensemble.append_round(trees, outputs)
        if original.tree_scales and ensemble.model.tree_scales:
            ensemble.model.tree_scales[begin:end] = original.tree_scales[begin:end]


class LinearBooster(Booster):
    """gblinear: a pass of coordinate descent."""

    _trainer: gblinear.LinearTrainer

    def _prepare(self, ensemble: Ensemble, cache: MatrixCache, data: Dataset) -> None:
        values, before = self.configuration.values, cache.booster
        if categorical_flags(cache.features).any():
            raise GradwoodError(
                "gblinear doesn't support categorical features. Encode them as columns of 0 and "
                "1, or use trees."
            )
        updater = ",".join(values["updater"]) or "shotgun"
        if updater not in ("shotgun", "coord_descent") or values["process_type"] != "default":
            raise GradwoodError(
                "gblinear takes updater='shotgun' or 'coord_descent', and no process_type."
            )
        self._settings = gblinear.LinearSettings(
            values["eta"],
            values["lambda"],
            values["alpha"],
            updater,
            values["feature_selector"],
            values["top_k"],
        )
        reusable = isinstance(before, LinearBooster) and before._given_x is self._given_x
        self._trainer = before._trainer if reusable else gblinear.LinearTrainer(self.x)
        labels = data.labels
        self._total_weight = labels.total_weight if labels.n_rows else float(data.n_rows)
        self.gradients = _like(cache.margin, 2)

    def step(self, ensemble: Ensemble, cache: MatrixCache, watcher: RoundWatcher | None) -> None:
        model, configuration = ensemble.model, self.configuration
        assert model.linear_weights is not None
        weights = model.linear_weights.copy()  # other threads may be predicting from the old ones
        key = key_for(configuration.values["seed"], "linear", model.n_rounds)
        largest_change = self._trainer.update(
            weights, self.gradients, self._total_weight, self._settings, key, configuration.threads
        )
        if watcher:
            watcher.leaf_values(weights)
        if not largest_change <= configuration.values["tolerance"]:
            model.linear_weights = weights
        model.linear_rounds += 1
