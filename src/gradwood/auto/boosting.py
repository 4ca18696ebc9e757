"""A model's forest, and the training of one."""

from functools import cached_property
from typing import Any

import numpy as np

from gradwood import loop
from gradwood.auto.derived import Derived, LevelTable, NumberPair
from gradwood.auto.job import Job
from gradwood.auto.levels import encode_folds
from gradwood.auto.lockstep import Lockstep
from gradwood.auto.racing import Recipe, race
from gradwood.auto.validation import Fold
from gradwood.boost import DMatrix, Learner, PredictionType
from gradwood.boost.learner import learner_of
from gradwood.boost.model import ModelData
from gradwood.boost.model_file import decode_model, encode_model
from gradwood.boost.objectives import get_objective
from gradwood.metrics import Labels
from gradwood.runtime.arrays import Array
from gradwood.runtime.keyed import key_for
from gradwood.runtime.threads import thread_count
from gradwood.trees.matrix import Matrix

_LINKS = {
    "sigmoid": ("binary:logistic", "reg:logistic"),
    "softmax": ("multi:softprob", "multi:softmax"),
    "exp": ("count:poisson", "reg:gamma", "reg:tweedie", "survival:aft", "survival:cox"),
    None: ("binary:hinge", "reg:expectileerror"),
}


class Trees:
    """A trained forest with the settings and curves of its training.

    Its methods take the schema's matrix, add the derived features, and answer in its terms.
    """

    def __init__(self, data: ModelData, threads: int | None) -> None:
        self.data = data
        self.threads = threads
        self.derived = Derived()
        self.parameters: dict[str, Any] = {}
        self.curves: dict[str, list[float]] = {}
        self._learner = learner_of(data, {"nthread": threads})

    @classmethod
    def from_bytes(cls, content: bytes, name: str, threads: int | None) -> "Trees":
        data = decode_model(content, name)
        if data.objective == "multi:softmax":  # the same trees, asked for probabilities
            data.objective = "multi:softprob"
        return cls(data, threads)

    def to_bytes(self) -> bytes:
        return encode_model(self.data, "ubj")

    @property
    def n_features(self) -> int:
        """The width of the schema's matrix."""
        return self.data.n_features - len(self.derived.sources)

    @property
    def n_outputs(self) -> int:
        return self.data.n_outputs

    def predict(self, x: Matrix) -> Array:
        """Return (rows, outputs) predictions; for two classes, the second one's probability."""
        wide = self.derived.widen(x)
        return self._learner.inplace_predict(wide, validate_features=False, strict_shape=True)

    def contributions(self, x: Matrix) -> Array:
        """Return SHAP values as (rows, outputs, features + baseline)."""
        wide = DMatrix(self.derived.widen(x), nthread=self.threads)
        values = self._learner.predict(
            wide, PredictionType.CONTRIBUTION, validate_features=False, strict_shape=True
        )
        if not self.derived.sources:
            return values
        return np.dstack([self.derived.credit(values, self.n_features), values[:, :, -1:]])

    @cached_property
    def gains(self) -> dict[int, float]:
        """The total gain of each feature that is used."""
        used = self._learner.calc_feature_score("total_gain") if self.data.trees else {}
        totals = np.array([used.get(index, 0.0) for index in range(self.data.n_features)])
        credited = self.derived.credit(totals, self.n_features).tolist()
        return {index: gain for index, gain in enumerate(credited) if gain or index in used}

    @cached_property
    def quantiles(self) -> tuple[float, ...]:
        levels = self._learner.parameters.get("quantile_alpha", ())
        return tuple(float(str(np.float32(level))) for level in levels)

    @property
    def link(self) -> str | None:
        """The function from margins to predictions, or None if it has no common name."""
        return next((link for link in _LINKS if self.data.objective in _LINKS[link]), "identity")

    def base_margin(self) -> Array:
        objective = get_objective(self.data.objective, self._learner.parameters)
        return np.broadcast_to(objective.to_margin(self.data.base_score), self.data.n_outputs)


def train_trees(job: Job) -> tuple[Trees, Array]:
    """Return the folds' average as one forest, and the held-out rows' out-of-fold predictions."""
    request = job.request
    tables: list[LevelTable] = []
    folds = job.validation.folds
    if request.target_means:
        features, n_classes = job.encoding.schema.features, len(job.encoding.label.classes)
        tables, folds = encode_folds(
            job.validation, features, n_classes, request.seed, request.threads
        )
    recipe = _raced(job, folds)
    parameters, pairs, _ = recipe
    folds = [recipe.applied_to(fold) for fold in folds]
    shared = {"base_score": _base_score(job), **parameters} if len(folds) > 1 else parameters
    seeds = [request.seed, *(int(key_for(request.seed, k)) >> 33 for k in range(1, len(folds)))]
    boosting = Lockstep(
        job,
        folds,
        [{**shared, "seed": seed} for seed in seeds],
        thread_count(request.threads),
        training_curve=True,
    )
    stopping = loop.EarlyStopping(request.patience, job.least_gain, restore_best=True)
    history = loop.MetricsTracker()
    callbacks = [stopping, *job.time_limit(), *job.callbacks("trees")]
    loop.run(boosting, request.rounds, callbacks, history=history, resume=job.resume("trees"))

    trees = Trees(boosting.average(), request.threads)
    trees.derived = Derived(tables, pairs)
    trees.parameters = {**parameters, "folds": len(folds), "pairs": len(pairs)}
    trees.curves = {
        name: [float(f"{value:.6g}") for value in curve] for name, curve in history.metrics.items()
    }
    return trees, boosting.predictions()


def _raced(job: Job, folds: list[Fold]) -> Recipe:
    """Race once: a resumed run takes the choices from its checkpoint."""

    def choices() -> tuple[Any, ...]:
        parameters, pairs, hidden = race(job, folds)
        changes = {name: it for name, it in parameters.items() if job.parameters.get(name) != it}
        return changes, list(pairs), list(hidden)

    changes, pairs, hidden = job.checkpoints.remembered("race", choices)
    return Recipe({**job.parameters, **changes}, [NumberPair(*pair) for pair in pairs], hidden)


def _base_score(job: Job) -> Array:
    """Folds start from one score, so that their average is a plain sum of trees."""
    rows, learner = job.validation.training, Learner(job.parameters)
    if not learner.parameters["boost_from_average"]:
        return np.full(1, 0.5, np.float32)
    objective = get_objective(job.parameters["objective"], learner.parameters)
    labels = Labels(rows.labels, rows.unit_weights(), rows.query_bounds())
    return objective.estimate_base_score(labels.among(rows.workers))
