"""The state of boosting: the model, and everything that is cached from it."""

import threading
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from gradwood.boost.data.batches import BatchedRows, add_to_batches
from gradwood.boost.data.dataset import Dataset
from gradwood.boost.data.match_columns import adopted_features, names_differ
from gradwood.boost.engine.boosters import GradientBooster, RoundUpdate
from gradwood.boost.engine.margin_cache import STALE, MarginCache
from gradwood.boost.model.linear import LinearModel
from gradwood.boost.model.model import BoostedModel, FeatureInfo, ModelBody
from gradwood.boost.model.tree_ensemble import TreeEnsemble
from gradwood.boost.objectives.base import Objective
from gradwood.boost.params.resolved import Configuration
from gradwood.boost.predictor import Predictor, base_margin
from gradwood.matrix.forms import blocks
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.cuda import OnDevice
from gradwood.trees.predict.forest import add_tree

#: A cache that is further behind than this catches up through the forest, not tree by tree.
_FEW_ROUNDS = 4


class Ensemble:
    """Every change to the model goes through here, so that no cache outlives what it came from.

    Hold `lock` to change the model or to use a cache. A predictor needs no lock.
    """

    def __init__(self, model: BoostedModel) -> None:
        self.model = model
        #: The model that process_type="update" takes its trees from.
        self.original: BoostedModel | None = None
        self.lock = threading.RLock()
        self.boosters: WeakKeyDictionary[Dataset, GradientBooster] = WeakKeyDictionary()
        #: Matrices whose margins are worth keeping even if they are only predicted on.
        self.expected: WeakSet[Dataset] = WeakSet()
        self._caches: WeakKeyDictionary[Dataset, MarginCache] = WeakKeyDictionary()
        self._objective: Objective | None = None
        self._base_margin = np.zeros((1, model.n_outputs), np.float32)
        self._predictor: Predictor | None = None
        self._label_width = 0  # not known until a matrix has shown it

    @property
    def fitted(self) -> bool:
        return self.model.body.is_fitted or self.original is not None

    def commit(self, update: RoundUpdate) -> None:
        """Add a round."""
        self._predictor = None
        self.original = update.original or self.original
        if isinstance(update.body, LinearModel):  # its caches start over whenever they are behind
            self.model.body = update.body
            return
        if update.body is not None:
            self.set_body(update.body)
        body = self.model.tree_body
        body.append_round(update.trees, update.outputs, update.scales)
        if update.cache is not None:
            update.cache.rounds = body.n_rounds

    def set_body(self, body: ModelBody) -> None:
        self._invalidate()
        self.model.body = body

    def set_features(self, features: FeatureInfo) -> None:
        self.model.features, self._predictor = features, None
        self.free_caches()

    def set_base_score(self, score: Any, configuration: Configuration) -> None:
        score = np.full(self.model.n_outputs, score, np.float32)
        margin = base_margin(self.model.body, score, configuration.objective)
        self.model.base_score = score
        if margin.tobytes() != self._base_margin.tobytes():
            self._base_margin = margin
            self._invalidate()

    def adopt(self, data: Dataset) -> None:
        """Take a matrix's columns and number of targets before training. Then call `apply`."""
        old = self.model.features
        new = adopted_features(old, data.features)
        outlines = [(f.count, f.names, f.types, f.column_categories) for f in (old, new)]
        if outlines[0] != outlines[1]:
            self.set_features(new)
        self._label_width = data.labels.n_targets

    def apply(self, configuration: Configuration) -> None:
        """Bring the model in line with new parameters, or refuse those that contradict it."""
        model, values, objective = self.model, configuration.values, configuration.objective
        if self.fitted:
            self._check_fits(configuration)
        else:
            n_outputs = model.n_outputs
            counts = configuration.output_counts(self._label_width or model.n_targets)
            model.n_classes, model.n_targets = counts
            if model.n_outputs != n_outputs:
                self.free_caches()
                model.base_score = np.full(model.n_outputs, 0.5, np.float32)
            shape = model.n_features + 1, model.n_outputs
            linear = configuration.linear
            self.set_body(LinearModel(np.zeros(shape, np.float32)) if linear else TreeEnsemble())
        if model.body.booster == "gbtree" and (configuration.drops or values["booster"] == "dart"):
            model.tree_body.scales = [1.0] * len(model.body.trees)
        if objective is not self._objective:
            self._objective, self._predictor = objective, None
        model.objective = objective.name
        model.boost_from_average = values["boost_from_average"] and "base_score" not in values
        score = values.get("base_score", model.base_score)
        if len(score) not in (1, model.n_outputs):
            if not model.n_features:  # the labels may yet show that many targets
                return
            raise GradwoodError(
                f"base_score has {len(score)} values, and the model has {model.n_outputs} "
                "output(s). Give one value, or one for each output."
            )
        self.set_base_score(score, configuration)

    def _check_fits(self, configuration: Configuration) -> None:
        model = self.model
        if configuration.linear != isinstance(model.body, LinearModel):
            raise GradwoodError(
                f"booster={configuration.values['booster']!r} can't continue a "
                f"{model.body.booster} model. Leave it as it was, or start a new model."
            )
        counts = configuration.output_counts(model.n_targets)
        if max(counts) != model.n_outputs and (counts[0] > 1 or counts[1] > 1 or model.n_classes):
            raise GradwoodError(
                f"These parameters need {max(counts)} output(s), and the model has "
                f"{model.n_outputs}. Leave num_class and the objective as they were."
            )

    def _invalidate(self) -> None:
        self._predictor = None
        for cache in self._caches.values():
            cache.rounds = STALE

    def free_caches(self) -> None:
        self._caches.clear()
        self.boosters.clear()

    def predictor(self) -> Predictor:
        predictor = self._predictor
        if predictor is None:
            with self.lock:
                predictor = self._predictor or Predictor(self.model, self._objective)
                self._predictor = predictor
        return predictor

    def cache_for(self, data: Dataset) -> MarginCache:
        cache = self._caches.get(data)
        if cache is None:
            cache = self._caches[data] = MarginCache(self.model.n_outputs, data.n_rows)
        cache.follow(data, self.model)
        return cache

    def cached_margins(self, data: Dataset, threads: int) -> Array | None:
        """Return a copy of a matrix's (n_rows, n_outputs) margins, if they are being kept."""
        if data not in self._caches and data not in self.expected:
            return None
        if names_differ(data.features, self.model.features):  # the caller may allow that
            return None
        with self.lock:
            return self.margins(self.cache_for(data), threads).T.copy()

    def margins(self, cache: MarginCache, threads: int) -> Array:
        """Return the cache's (n_outputs, n_rows) array of margins, brought up to date."""
        body, margin, done = self.model.body, cache.host_margin(), cache.rounds
        if done != (rounds := body.n_rounds):
            cache.rounds = STALE  # until all is added, since Ctrl-C may come at any point
            self.fill_margins(margin, cache, body, threads, done)
            cache.rounds = rounds
        return margin

    def fill_margins(
        self, margin: Array, cache: MarginCache, body: ModelBody, threads: int, done: int = STALE
    ) -> None:
        """Bring (n_outputs, n_rows) margins from `done` rounds of a body to all of them."""
        x, sizes = cache.features.x, (len(margin), self.model.n_features)
        if done == STALE or isinstance(body, LinearModel):
            margin.T[...], done = self._base_margin if cache.start is None else cache.start, 0
        if isinstance(body, LinearModel):
            for rows, block in blocks(x):
                body.add_margins(block, margin.T[rows], threads=threads)
        elif (begin := body.round_bounds[done]) == len(body.trees):
            return
        elif isinstance(x, BatchedRows):
            cuts = next((data.bins.trained_cuts for data in self.boosters), None)
            add_to_batches(body, x, margin.T, (begin, None), cuts, threads)
        elif isinstance(x, OnDevice):
            from gradwood.trees.cuda import memory, traverse

            on_device = memory.upload(margin)
            traverse.add_margins(body.scorer(*sizes, (begin, None)), x, on_device, 0, None)
            on_device.copy_to_host(margin)
        elif body.n_rounds - done > _FEW_ROUNDS:
            forest = self.predictor().scorer if body is self.model.body else body.scorer(*sizes)
            forest.add_margins(x, margin.T, begin, None, threads)
        else:
            for index in range(begin, len(body.trees)):
                tree, output = body.trees[index], body.outputs[index]
                scale = 1.0 if body.scales is None else body.scales[index]
                add_tree(tree, x, margin[output : output + tree.values.shape[1]], scale, threads)
