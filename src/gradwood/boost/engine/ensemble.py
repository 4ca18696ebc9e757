"""A model in use: its data, its predictor, and its margins on the matrices that it has seen."""

import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from gradwood.boost.data.batches import add_to_batches
from gradwood.boost.data.convert import Features
from gradwood.boost.data.dataset import Dataset
from gradwood.boost.data.match_columns import adopt_columns, align, categories_of, other_names
from gradwood.boost.engine import gblinear
from gradwood.boost.model.model import ModelData
from gradwood.boost.params.resolved import Configuration
from gradwood.matrix.batches import Batches
from gradwood.matrix.forms import Matrix, blocks
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.binning.binned_matrix import Cuts
from gradwood.trees.cuda import OnDevice
from gradwood.trees.predict.forest import Forest, add_tree
from gradwood.trees.tree import Tree

STALE = -1

#: A cache that is further behind than this catches up through the forest, not tree by tree.
_FEW_ROUNDS = 4


class MatrixCache:
    """What is kept for one matrix. It must not refer to the matrix, or neither would be freed."""

    def __init__(self, n_outputs: int, n_rows: int) -> None:
        self.revision = STALE
        self.source: Features | None = None
        self.features: Features  # `source`, with the model's columns and codes
        self.start: Array | None = None  # the matrix's own base margin
        self.margin = scratch.zeros((n_outputs, n_rows), np.float32, rewritten=True)
        self.rounds = STALE  # how many of them `margin` holds
        self.on_device: Any = None  # a GPU's array that takes the place of `margin` for now
        self.booster: Any = None  # the buffers for training on this matrix


class Ensemble:
    """Every change to the model goes through here, so that no cache outlives what it came from.

    Hold `lock` to change the model or to use a cache. Plain prediction needs no lock.
    """

    def __init__(self, model: ModelData) -> None:
        self.model = model
        self.categories = categories_of(model)
        self.base_margin = np.zeros((1, model.n_outputs), np.float32)
        #: The model that process_type="update" draws its trees from.
        self.original: ModelData | None = None
        self.lock = threading.RLock()
        self.caches: WeakKeyDictionary[Dataset, MatrixCache] = WeakKeyDictionary()
        #: Matrices whose margins are worth keeping even if they are only predicted on.
        self.expected: WeakSet[Dataset] = WeakSet()
        self._forest: Forest | None = None
        self._label_width = 0  # not known until a matrix has shown it

    @property
    def fitted(self) -> bool:
        model = self.model
        if model.trees or model.linear_rounds or self.original is not None:
            return True
        return model.linear_weights is not None and bool(model.linear_weights.any())

    def adopt(self, data: Dataset) -> None:
        """Take a matrix's columns and number of targets, before anything is learned.

        Call `apply` before the model is used.
        """
        model = self.model
        before = model.n_features, model.feature_names, model.feature_types, self.categories
        adopt_columns(model, data.features)
        self.categories = data.features.categories
        if before != (model.n_features, model.feature_names, model.feature_types, self.categories):
            self.caches.clear()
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
                self.caches.clear()
                model.base_score = np.full(model.n_outputs, 0.5, np.float32)
            shape = model.n_features + 1, model.n_outputs
            model.linear_weights = np.zeros(shape, np.float32) if configuration.linear else None
            model.tree_scales = None
            self.changed()
        if model.tree_scales is None and (configuration.drops or values["booster"] == "dart"):
            model.tree_scales = [1.0] * len(model.trees)
        model.booster = values["booster"] if model.tree_scales is None else "dart"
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
        if configuration.linear != (model.booster == "gblinear"):
            raise GradwoodError(
                f"booster={configuration.values['booster']!r} can't continue a {model.booster} "
                "model. Leave it as it was, or start a new model."
            )
        counts = configuration.output_counts(model.n_targets)
        if max(counts) != model.n_outputs and (counts[0] > 1 or counts[1] > 1 or model.n_classes):
            raise GradwoodError(
                f"These parameters need {max(counts)} output(s), and the model has "
                f"{model.n_outputs}. Leave num_class and the objective as they were."
            )

    def set_base_score(self, score: Any, configuration: Configuration) -> None:
        score = np.full(self.model.n_outputs, score, np.float32)
        margin = configuration.objective.to_margin(score)[None]
        if configuration.linear:  # XGBoost's starts every output from the first one's score
            margin = np.full_like(margin, margin[0, 0])
        self.model.base_score = score
        if margin.tobytes() != self.base_margin.tobytes():
            self.base_margin = margin
            self.changed()

    def changed(self) -> None:
        """Forget all that was worked out from the model."""
        self._forest = None
        for cache in self.caches.values():
            cache.rounds = STALE

    def append_round(self, trees: list[Tree], outputs: Sequence[int], scale: float = 1.0) -> None:
        model = self.model
        self._forest = None
        model.trees += trees
        model.tree_outputs += outputs
        if model.tree_scales is not None:
            model.tree_scales += [scale] * len(trees)
        model.round_bounds.append(len(model.trees))

    def keep_rounds(self, rounds: int) -> None:
        """Drop all later rounds' trees."""
        model = self.model
        n_trees = model.round_bounds[rounds]
        model.trees, model.tree_outputs = model.trees[:n_trees], model.tree_outputs[:n_trees]
        model.round_bounds = model.round_bounds[: rounds + 1]
        if model.tree_scales is not None:
            model.tree_scales = model.tree_scales[:n_trees]
        self.changed()

    def bookmark(self) -> dict[str, Any]:
        """Return what later rounds may change or add to."""
        model = self.model
        scales = model.tree_scales and list(model.tree_scales)
        return {"rounds": model.n_rounds, "scales": scales, "weights": model.linear_weights}

    def return_to(self, bookmark: dict[str, Any]) -> None:
        """Undo the rounds since a bookmark."""
        model = self.model
        with self.lock:
            if model.linear_weights is None:
                self.keep_rounds(bookmark["rounds"])
                if model.tree_scales is not None:
                    model.tree_scales = list(bookmark["scales"] or [1.0] * len(model.trees))
            else:
                model.linear_weights, model.linear_rounds = bookmark["weights"], bookmark["rounds"]
            self.changed()

    def forest(self) -> Forest:
        forest = self._forest
        if forest is None:
            with self.lock:
                forest = self._forest = self._forest or self.model.forest()
        return forest

    def starting_margins(self, own: Array | None, n_rows: int) -> Array:
        """Return a new (n_rows, n_outputs) array of the margins before any round."""
        if own is None:
            return self.base_margin.repeat(n_rows, 0)
        self._check_margin(own, n_rows)
        return own.copy()

    def _check_margin(self, own: Array, n_rows: int) -> None:
        if own.shape != (n_rows, self.model.n_outputs):
            raise GradwoodError(
                f"Invalid shape of base_margin: it is {own.shape}, and the model needs "
                f"{(n_rows, self.model.n_outputs)}."
            )

    def cache_for(self, data: Dataset) -> MatrixCache:
        """Return a matrix's cache, in step with whatever has been set on the matrix."""
        cache = self.caches.get(data)
        if cache is None:
            cache = self.caches[data] = MatrixCache(self.model.n_outputs, data.n_rows)
        if cache.revision != data.revision:
            if cache.source is not data.features:
                cache.features = align(data.features, self.model, self.categories)
                cache.source, cache.rounds = data.features, STALE
            start = data.fields.get("base_margin")
            if start is not cache.start:
                if start is not None:
                    self._check_margin(start, data.n_rows)
                cache.start, cache.rounds = start, STALE
            cache.revision = data.revision
        return cache

    def cached_margins(self, data: Dataset, threads: int) -> Array | None:
        """Return a copy of a matrix's (n_rows, n_outputs) margins, if they are being kept."""
        if data not in self.caches and data not in self.expected:
            return None
        if other_names(data.features, self.model):  # the caller decides whether that is an error
            return None
        with self.lock:
            return self.margins(self.cache_for(data), threads).T.copy()

    def restart(self, cache: MatrixCache, margin: Array) -> None:
        """Set (n_outputs, n_rows) margins to what they are before any round."""
        margin.T[...] = self.base_margin if cache.start is None else cache.start

    def margins(self, cache: MatrixCache, threads: int) -> Array:
        """Return the cache's own (n_outputs, n_rows) margins, brought up to date."""
        model, margin, done = self.model, cache.margin, cache.rounds
        rounds = model.n_rounds
        if cache.on_device is not None:
            cache.on_device.copy_to_host(margin)
            cache.on_device = None
        if done == rounds:
            return margin
        cache.rounds = STALE  # until all is added, for Ctrl-C may come at any point
        x = cache.features.x
        if model.linear_weights is not None:
            self.restart(cache, margin)
            for rows, block in blocks(x):
                gblinear.add_margins(model.linear_weights, block, margin.T[rows], threads)
        else:
            if done == STALE:
                self.restart(cache, margin)
                done = 0
            self.add_trees(model, x, margin, done, threads)
        cache.rounds = rounds
        return margin

    def add_trees(
        self, model: ModelData, x: Matrix | Batches, margin: Array, first: int, threads: int
    ) -> None:
        """Add a model's rounds from `first` on to (n_outputs, n_rows) margins."""
        begin = model.round_bounds[first]
        if isinstance(x, Batches):
            add_to_batches(model, x, margin.T, (begin, None), self._training_cuts(), threads)
            return
        if isinstance(x, OnDevice):
            from gradwood.boost.engine.cuda import add_trees

            add_trees(model, x, margin, begin)
            return
        if model.n_rounds - first > _FEW_ROUNDS:
            forest = self.forest() if model is self.model else model.forest()
            forest.add_margins(x, margin.T, begin, len(model.trees), threads)
            return
        for index in range(begin, len(model.trees)):
            tree, output = model.trees[index], model.tree_outputs[index]
            scale = 1.0 if model.tree_scales is None else model.tree_scales[index]
            add_tree(tree, x, margin[output : output + tree.values.shape[1]], scale, threads)

    def _training_cuts(self) -> Cuts | None:
        trained = (data for data, cache in self.caches.items() if cache.booster is not None)
        return next((data.bins.trained_cuts for data in trained), None)
