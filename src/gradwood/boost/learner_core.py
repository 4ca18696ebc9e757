"""A model with its parameters: rounds, evaluation and prediction."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradwood.boost.data import field_checks
from gradwood.boost.data.convert import read_features
from gradwood.boost.data.dataset import Dataset
from gradwood.boost.data.dmatrix import DMatrix, dataset_of
from gradwood.boost.data.match_columns import align, wrong_width
from gradwood.boost.engine import dart
from gradwood.boost.engine.backend import backend_for
from gradwood.boost.engine.ensemble import Ensemble
from gradwood.boost.engine.predict import SUMS, VALUE, finish
from gradwood.boost.engine.round import CustomObjective, run_round
from gradwood.boost.formats import io
from gradwood.boost.formats.table import encode_model
from gradwood.boost.model.model import BoostedModel, FeatureInfo
from gradwood.boost.params.resolved import ComputeContext, Configuration, GivenParameters
from gradwood.boost.params.table import Arguments, as_pairs, warn_of_unknown
from gradwood.boost.predictor import Predictor
from gradwood.matrix.forms import to_host
from gradwood.metrics import Metric
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import current
from gradwood.trees.cuda import host_array

_STATE_VERSION = 1
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class LearnerCore:
    """What the training loop needs of a Learner."""

    def __init__(self, params: Arguments | None = None, cache: Iterable[DMatrix] = ()) -> None:
        self._ensemble = Ensemble(BoostedModel())
        self._given = GivenParameters({}, {})
        self._latest: Configuration | None = None
        self._current: Configuration | None = None  # None until changed parameters are applied
        self.set_params(params or {})
        expected = [dataset_of(data) for data in cache or ()]
        self._ensemble.expected.update(expected)
        if expected:
            self._ensemble.adopt(expected[0])

    def _install(self, model: BoostedModel, given: GivenParameters) -> None:
        """Take a new model, or raise and keep the old one."""
        ensemble, configuration = Ensemble(model), Configuration(given.parsed)
        if configuration.objective.name == model.objective:
            configuration.objective.restore(model.objective_state)
        ensemble.apply(configuration)
        self._ensemble, self._given = ensemble, given
        self._latest = self._current = configuration

    # Parameters

    def set_param(self, name: str, value: Any) -> None:
        """Set one parameter, from a value or from text."""
        self.set_params([(name, value)])

    def set_params(self, params: Arguments) -> None:
        """Set parameters. A bad value is an error and sets nothing; an unknown name warns."""
        pairs = as_pairs(params)
        with self._ensemble.lock:
            given = self._given.updated(pairs)
            if given.parsed.get("validate_parameters", True) and given.parsed.get("verbosity", 1):
                warn_of_unknown(pairs)
            if any(name == "process_type" for name, _ in pairs):
                self._ensemble.original = None
            self._given, self._current = given, None

    def configure(self) -> None:
        """Check the parameters together and apply them now, rather than when first needed."""
        self._configuration()

    def _configuration(self) -> Configuration:
        with self._ensemble.lock:
            if self._current is None:
                configuration = Configuration(self._given.parsed, self._latest)
                self._ensemble.apply(configuration)
                self._latest = self._current = configuration
            return self._current

    @property
    def configuration_arguments(self) -> dict[str, Any]:
        """The parameters that have been set, as they were written."""
        return dict(self._given.written)

    @property
    def parameters(self) -> Mapping[str, Any]:
        """All parameters in force, parsed and under their main names."""
        return (self._current or self._configuration()).values

    @property
    def context(self) -> ComputeContext:
        return self._configuration().context

    # Training

    def update_one_iter(
        self, i: int, data: DMatrix, objective: CustomObjective | None = None
    ) -> None:
        """Add a round. `objective(margins, data)`, if given, returns gradients and hessians."""
        ensemble = self._ensemble
        with ensemble.lock:
            run_round(ensemble, self._current or self._configuration(), data, i, objective)

    def boost_one_iter(self, i: int, data: DMatrix, grad: Any, hess: Any) -> None:
        """Add a round that fits these gradients and hessians, with row weights already applied."""
        with self._ensemble.lock:
            run_round(self._ensemble, self._configuration(), data, i, (grad, hess))

    def evaluate(
        self, datasets: Sequence[DMatrix], names: Sequence[str]
    ) -> list[tuple[str, str, float]]:
        """Return (name, metric, value) for each metric on each dataset."""
        if len(datasets) != len(names):
            raise GradwoodError(f"There are {len(datasets)} datasets and {len(names)} names.")
        ensemble, scores = self._ensemble, []
        with ensemble.lock:
            for data, name in zip(map(dataset_of, datasets), names, strict=True):
                data.synchronize()
                configuration = self._ready_for(data)
                threads = configuration.threads
                margin = ensemble.margins(ensemble.cache_for(data), threads)
                values = configuration.objective.transform_for_metrics(margin.T, threads)
                labels = data.labels.among(current())
                for metric in configuration.metrics:
                    scores.append((name, metric.name, metric(values, labels, threads)))
        return scores

    def eval_one_iter(self, i: int, datasets: Sequence[DMatrix], names: Sequence[str]) -> str:
        """Return the line "[i]\\tname-metric:value", with an entry for each metric and dataset."""
        scores = self.evaluate(datasets, names)
        return f"[{i}]" + "".join(f"\t{name}-{metric}:{x:.17f}" for name, metric, x in scores)

    def reset(self) -> None:
        """Free the margins and the buffers that are kept for training. The model stays."""
        with self._ensemble.lock:
            self._ensemble.free_caches()
            self._ensemble.original = None

    # Prediction

    def _ready_for(self, data: Dataset) -> Configuration:
        if not self._ensemble.model.n_features:
            with self._ensemble.lock:
                self._ensemble.adopt(data)
                self._current = None
        return self._current or self._configuration()

    def predict(
        self,
        data: DMatrix,
        type: int = VALUE,
        layer_begin: int = 0,
        layer_end: int = 0,
        training: bool = False,
        *,
        validate_features: bool = True,
        strict_shape: bool = False,
    ) -> Array:
        """Predict from rounds [layer_begin, layer_end), where an end of 0 means all.

        With `training`, dart leaves out the trees that its next round drops. With `strict_shape`,
        the axis of outputs stays even if there is only one.
        """
        dataset = dataset_of(data)
        configuration, ensemble = self._ready_for(dataset), self._ensemble
        backend, threads = backend_for(configuration), configuration.threads
        model, objective, predictor = ensemble.model, configuration.objective, None
        if training and configuration.drops and type in SUMS:
            if kept := dart.without_dropped(model.tree_body, configuration.values):
                predictor = Predictor(replace(model, body=kept), objective)
        elif type in SUMS and not (layer_begin or layer_end):
            margin = ensemble.cached_margins(dataset, threads)
            if margin is not None:
                return finish(margin, objective, type, strict_shape, threads)
        x = align(dataset.features, model.features, validate_features).x
        start = dataset.fields.get("base_margin")
        request = type, layer_begin, layer_end, strict_shape, threads
        return host_array(backend.predict(predictor or ensemble.predictor(), x, start, *request))

    def inplace_predict(
        self,
        x: Any,
        type: int = VALUE,
        missing: float | None = np.nan,
        layer_begin: int = 0,
        layer_end: int = 0,
        *,
        base_margin: Any = None,
        validate_features: bool = True,
        strict_shape: bool = False,
    ) -> Array:
        """As `predict`, for an array, a sparse matrix or a frame."""
        configuration, ensemble = self._current or self._configuration(), self._ensemble
        expected = ensemble.model.features
        plain = x.__class__ is np.ndarray and x.ndim == 2 and missing != missing
        if plain and x.dtype is _FLOAT64 and len(x) == 1:
            x = x.astype(_FLOAT32)
        if plain and x.dtype is _FLOAT32 and x.flags.c_contiguous:
            if x.shape == (1, expected.count) and type == VALUE and base_margin is None:
                is_usual = not (layer_begin or layer_end or strict_shape or configuration.on_gpu)
                if is_usual and (of_one_row := ensemble.predictor().of_one_row):
                    return of_one_row(x)
        else:
            if expected.count == 1 and isinstance(x, np.ndarray) and x.ndim == 1:
                x = x[:, None]
            x = align(read_features(x, missing), expected, validate_features, narrow=False).x
        if x.shape[1] != expected.count:
            raise wrong_width(expected, x.shape[1])
        if base_margin is not None:
            base_margin = field_checks.float_field("base_margin", base_margin, x.shape[0])
        predict, threads = backend_for(configuration).predict, configuration.threads
        predictor = ensemble.predictor()
        return predict(
            predictor, x, base_margin, type, layer_begin, layer_end, strict_shape, threads
        )

    # State

    @property
    def boosted_rounds(self) -> int:
        return self._ensemble.model.n_rounds

    def __getstate__(self) -> dict[str, Any]:
        """The model in its file format, which later versions will read, and the parameters."""
        model, original = model_of(self), self._ensemble.original
        return {
            "version": _STATE_VERSION,
            "written": self._given.written,
            "parameters": self._given.parsed,
            "model": encode_model(model, "ubj") if model.n_features else None,
            "original": original and encode_model(original, "ubj"),
            "attributes": dict(model.attributes),
            "feature_names": model.features.names,
            "feature_types": model.features.types,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _STATE_VERSION:
            raise GradwoodError("This learner was saved by a newer gradwood. Upgrade to open it.")
        if state["model"] is None:
            features = FeatureInfo(0, list(state["feature_names"]), list(state["feature_types"]))
            model = BoostedModel(features=features, attributes=dict(state["attributes"]))
        else:
            model = io.read_model(state["model"])
        parsed = GivenParameters({}, {}).updated(state["parameters"]).parsed
        self._install(model, GivenParameters(dict(state["written"]), parsed))
        self._ensemble.original = state["original"] and io.read_model(state["original"])


def model_of(learner: LearnerCore) -> BoostedModel:
    """Return the model, to read but not to change. It is no method, so that users don't see it."""
    objective, model = learner._configuration().objective, learner._ensemble.model
    model.objective_state = objective.saved_state()
    return model


def contributions_against(
    learner: LearnerCore, data: DMatrix, background: DMatrix, rounds: tuple[int, int], check: bool
) -> Array:
    """Return interventional SHAP values, shaped as `predict` shapes contributions."""
    threads, model = learner._configuration().threads, learner._ensemble.model
    dataset = dataset_of(data)
    x, others = (
        to_host(align(each.features, model.features, check).x)
        for each in (dataset, dataset_of(background))
    )
    start, span = dataset.fields.get("base_margin"), model.body.tree_range(*rounds)
    values = learner._ensemble.predictor().contributions_against(x, others, threads, start, span)
    return values if values.shape[1] > 1 else values[:, 0]


def metrics_of(learner: LearnerCore) -> Sequence[Metric]:
    """Return what `evaluate` measures."""
    return learner._configuration().metrics
