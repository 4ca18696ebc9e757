"""From a round's gradients to a RoundUpdate: new trees, revised trees, or linear weights.

A booster holds the buffers for training on one matrix. It reads the model and never changes it.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from gradwood.boost.data.bin_cache import categorical_flags
from gradwood.boost.data.dataset import Dataset
from gradwood.boost.engine import dart, gblinear
from gradwood.boost.engine.growth_settings import growth_settings, revising_steps
from gradwood.boost.engine.margin_cache import STALE, MarginCache
from gradwood.boost.engine.refresh_prune import prune, refresh
from gradwood.boost.model.linear import LinearModel
from gradwood.boost.model.model import BoostedModel, ModelBody
from gradwood.boost.model.tree_ensemble import TreeEnsemble
from gradwood.boost.params.resolved import Configuration
from gradwood.matrix.forms import Matrix, to_host
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import Workers, current
from gradwood.trees.binning.binned_matrix import BinnedMatrix
from gradwood.trees.grow.grower import Grower
from gradwood.trees.predict.midpoints import with_midpoints
from gradwood.trees.tree import Tree


class RoundUpdate(NamedTuple):
    """What a round changes. Only `Ensemble.commit` applies it."""

    trees: list[Tree]
    outputs: list[int]
    scales: list[float]  # empty if all are 1
    body: ModelBody | None = None  # replaces the model's, before the trees are added
    cache: MarginCache | None = None  # has this round's trees in its margins already
    original: BoostedModel | None = None  # the model that later rounds take trees from


def worker_group() -> Workers | None:
    return workers if (workers := current()).size > 1 else None


class GradientBooster(ABC):
    """Made for one configuration, one revision of the matrix and one group of workers."""

    gradients: Array  # (n_outputs, n_rows, 2) float32, filled before each step
    #: (columns, n_rows, 2) float32, if this step's splits are chosen on these instead.
    split_gradients: Array | None = None
    #: Whether `step` itself raises on gradients that are not finite, at no extra cost.
    checks_gradients = False
    #: Whether `fused_step` can compute the objective's gradients itself.
    can_fuse = False

    def __init__(
        self, model: BoostedModel, cache: MarginCache, data: Dataset, configuration: Configuration
    ) -> None:
        self.made_for = configuration, data.revision, worker_group()
        self.cache, self.configuration = cache, configuration
        self._prepare(model, data)

    @cached_property
    def x(self) -> Matrix:
        return to_host(self.cache.features.x)

    @abstractmethod
    def _prepare(self, model: BoostedModel, data: Dataset) -> None: ...

    def baseline(self, model: BoostedModel, original: BoostedModel | None) -> TreeEnsemble | None:
        """Return the trees at which this round's gradients are taken, if not the model's."""
        return None

    @abstractmethod
    def step(self, model: BoostedModel, original: BoostedModel | None) -> RoundUpdate:
        """Fit `gradients`."""

    def fused_step(self, model: BoostedModel) -> RoundUpdate | None:
        """Compute gradients and fit them on a device, or return None for the host to do it."""
        return None


class _WithTrees(GradientBooster):
    def _prepare(self, model: BoostedModel, data: Dataset) -> None:
        self._settings = growth_settings(self.configuration, model.features, data)
        self._revisers = revising_steps(self.configuration)

    def _revised(self, tree: Tree, output: int) -> Tree:
        leaves, threads = self.configuration.values["refresh_leaf"], self.configuration.threads
        for reviser in self._revisers:
            if reviser == "prune":
                tree = prune(tree, self._settings)
            else:
                gradients = self.gradients[output : output + tree.values.shape[1]]
                tree = refresh(tree, self.x, gradients, self._settings, leaves, threads)
        return tree


class TreeBooster(_WithTrees):
    """gbtree and dart: new trees for each output, or with vector leaves for all at once."""

    checks_gradients = True
    _bins_class: type[Any] = BinnedMatrix
    _grower_class: type[Any] = Grower

    def _prepare(self, model: BoostedModel, data: Dataset) -> None:
        super()._prepare(model, data)
        cache, values, threads = self.cache, self.configuration.values, self.configuration.threads
        vector_leaves = values["multi_strategy"] == "multi_output_tree" and model.n_outputs > 1
        binned = data.bins.binned(
            cache.features, data.labels, values["max_bin"], threads, self._bins_class
        )
        arguments = binned, model.n_outputs, vector_leaves, threads
        self._grower: Grower = cache.workspace(
            (arguments, worker_group()), lambda: self._grower_class(*arguments)
        )
        if cache.margin is not self._grower.margin:
            if cache.rounds != STALE:
                self._grower.margin[...] = cache.margin
            cache.margin = self._grower.margin
        self.gradients = self._grower.gradients
        self._grown = range(1 if vector_leaves else model.n_outputs)
        self._copies = range(values["num_parallel_tree"])
        self._exact = values["tree_method"] == "exact" or "grow_colmaker" in values["updater"]
        self._outputs = [output for output in self._grown for _ in self._copies]

    def baseline(self, model: BoostedModel, original: BoostedModel | None) -> TreeEnsemble | None:
        if not self.configuration.drops:
            return None
        return dart.without_dropped(model.tree_body, self.configuration.values)

    def step(self, model: BoostedModel, original: BoostedModel | None) -> RoundUpdate:
        cache, values, body = self.cache, self.configuration.values, model.tree_body
        number, seed = body.n_rounds, values["seed"]
        dropped = dart.dropped_trees(body, values) if self.configuration.drops else []
        # The grower knows each row's leaf, so it updates the cache for far less than a traversal.
        in_place = cache.rounds == number and not dropped and not self._revisers
        if in_place:
            cache.rounds = STALE
        keys = [[key_for(seed, number, k, copy) for copy in self._copies] for k in self._grown]
        if self.split_gradients is None:
            trees = self._grower.grow_round(self._settings, keys, in_place)
        else:
            trees = self._grower.grow_on(self.split_gradients, self._settings, keys[0], in_place)
        if self._exact:
            trees = [with_midpoints(tree, self.x, self.configuration.threads) for tree in trees]
        if self._revisers:
            trees = list(map(self._revised, trees, self._outputs))
        changed, scales = None, []
        if dropped:
            changed, scale = dart.rescaled(body, dropped, values)
            scales = [scale] * len(trees)
        if body.n_parallel != len(self._copies):
            changed = replace(changed or body, n_parallel=len(self._copies))
        return RoundUpdate(trees, self._outputs, scales, changed, cache if in_place else None)


class RevisingBooster(_WithTrees):
    """process_type="update": the model starts over, and takes back a revised round at a time."""

    def _prepare(self, model: BoostedModel, data: Dataset) -> None:
        super()._prepare(model, data)
        self.gradients = self.cache.new_buffer(2)

    def baseline(self, model: BoostedModel, original: BoostedModel | None) -> TreeEnsemble | None:
        return None if original else model.tree_body.take_rounds(())

    def step(self, model: BoostedModel, original: BoostedModel | None) -> RoundUpdate:
        source, number = (original, model.n_rounds) if original else (model.copy(), 0)
        if number >= source.n_rounds:
            raise GradwoodError(
                f"No more trees are left to update: the model had {source.n_rounds} rounds. "
                "With process_type='update', start from a trained model and run no more than that."
            )
        old = source.tree_body.take_rounds([number])
        trees = list(map(self._revised, old.trees, old.outputs))
        body = self.baseline(model, original)
        return RoundUpdate(trees, old.outputs, old.scales or [], body, original=source)


class LinearBooster(GradientBooster):
    """gblinear: a pass of coordinate descent."""

    def _prepare(self, model: BoostedModel, data: Dataset) -> None:
        if categorical_flags(self.cache.features).any():
            raise GradwoodError(
                "gblinear doesn't support categorical features. Encode them as columns of 0 and "
                "1, or use trees."
            )
        gblinear.check_parameters(self.configuration.values)
        self._trainer = self.cache.workspace("linear", lambda: gblinear.LinearTrainer(self.x))
        labels = data.labels
        self._total_weight = labels.total_weight if labels.n_rows else float(data.n_rows)
        self.gradients = self.cache.new_buffer(2)

    def step(self, model: BoostedModel, original: BoostedModel | None) -> RoundUpdate:
        body, values = model.body, self.configuration.values
        assert isinstance(body, LinearModel)
        weights = body.weights.copy()
        key = key_for(values["seed"], "linear", body.n_rounds)
        largest_change = self._trainer.update(
            weights, self.gradients, self._total_weight, values, key, self.configuration.threads
        )
        if largest_change <= values["tolerance"]:
            weights = body.weights
        return RoundUpdate([], [], [], LinearModel(weights, body.n_rounds + 1))
