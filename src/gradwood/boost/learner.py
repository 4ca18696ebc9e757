"""The engine under both fronts: a model, its parameters, and a round at a time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradwood import loop
from gradwood.boost.data import field_checks
from gradwood.boost.data.categories import Categories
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
from gradwood.boost.formats.xgboost import config_file
from gradwood.boost.formats.xgboost.dump import FeatureMap, dump_model
from gradwood.boost.model.model import BoostedModel, FeatureInfo
from gradwood.boost.objectives.base import Task
from gradwood.boost.params.resolved import Configuration, Context, GivenParameters
from gradwood.boost.params.table import Arguments, as_pairs, warn_of_unknown
from gradwood.boost.predictor import Predictor
from gradwood.boost.trainable import Boosting, CustomMetric, Evals, RoundObjective
from gradwood.metrics import Metric
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath
from gradwood.runtime.workers import current
from gradwood.trees.cuda import host_array

_STATE_VERSION = 1
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class Learner:
    """Boosted trees or a boosted linear model, with XGBoost's parameters and model file.

    Margins are kept for the matrices in `cache`, and for any that is trained or evaluated on, for
    as long as the matrix lives. Any number of threads may predict at once.

    Inside `gradwood.distributed()`, every worker trains and evaluates together, on its own rows.
    """

    __module__ = "gradwood"  # the name that pickles keep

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
        """Take a whole new model, or raise and keep the old one."""
        ensemble, configuration = Ensemble(model), Configuration(given.parsed)
        if configuration.objective.name == model.objective:
            configuration.objective.restore(model.objective_state)
        ensemble.apply(configuration)
        self._ensemble, self._given = ensemble, given
        self._latest = self._current = configuration

    def __repr__(self) -> str:
        model = self._ensemble.model
        return f"<Learner of {model.n_rounds} rounds on {model.n_features} features>"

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
    def context(self) -> Context:
        return self._configuration().context

    def save_config(self) -> str:
        """Return all parameters as JSON."""
        return config_file.write_config(self._configuration(), self._given.parsed, model_of(self))

    def load_config(self, config: str | bytes) -> None:
        """Set the parameters that `save_config`, ours or XGBoost's, wrote."""
        found = config_file.read_config(config, self._ensemble.fitted)
        self._given = self._given.without(["eval_metric", "updater"]).updated(found)
        self._current = None

    # Training

    def train(
        self,
        data: DMatrix,
        rounds: int,
        *,
        evals: Evals = (),
        objective: RoundObjective | None = None,
        metric: CustomMetric | None = None,
        callbacks: Iterable[loop.Callback] = (),
        history: loop.MetricsTracker | None = None,
        log_interval: int = 10,
        resume: StrPath | None = None,
    ) -> loop.TrainResult:
        """Add up to `rounds` rounds, counting those of the run that `resume` continues."""
        dataset_of(data)  # refused before any callback starts
        boosting = Boosting(self, data, evals, objective, metric)
        return loop.run(
            boosting, rounds, callbacks, history=history, log_interval=log_interval, resume=resume
        )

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
                data.agree()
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
        if not (plain and x.dtype is _FLOAT32 and x.flags.c_contiguous):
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

    # The model

    @property
    def boosted_rounds(self) -> int:
        return self._ensemble.model.n_rounds

    @property
    def groups(self) -> int:
        """The number of outputs: classes, targets or quantiles."""
        return model_of(self).n_outputs

    @property
    def num_features(self) -> int:
        return self._ensemble.model.n_features

    @property
    def task(self) -> Task:
        return self._configuration().objective.task

    @property
    def base_score(self) -> Array:
        """Each output's prediction before any round."""
        return model_of(self).base_score.copy()

    def calc_feature_score(
        self, importance_type: str = "weight", trees: Iterable[int] | None = None
    ) -> dict[int, Any]:
        """Map each used feature's index to its weight, gain, cover, total_gain or total_cover."""
        return model_of(self).feature_scores(importance_type, trees)

    def set_attr(self, name: str, value: Any) -> None:
        """Keep a value, as text, with the model. None removes it."""
        if value is None:
            self.del_attr(name)
        else:
            self._ensemble.model.attributes[str(name)] = str(value)

    def get_attr(self, name: str) -> str | None:
        return self._ensemble.model.attributes.get(name)

    def del_attr(self, name: str) -> bool:
        """Remove an attribute, and return whether it was there."""
        return self._ensemble.model.attributes.pop(name, None) is not None

    @property
    def attr_names(self) -> list[str]:
        return sorted(self._ensemble.model.attributes)

    @property
    def feature_names(self) -> list[str] | None:
        return list(self._ensemble.model.features.names) or None

    @feature_names.setter
    def feature_names(self, names: Sequence[str] | None) -> None:
        checked = field_checks.checked_names(names, self.num_features or None, forbidden="")
        self._ensemble.set_features(replace(self._ensemble.model.features, names=checked or []))

    @property
    def feature_types(self) -> list[str] | None:
        return list(self._ensemble.model.features.types) or None

    @feature_types.setter
    def feature_types(self, types: Sequence[str] | None) -> None:
        checked = field_checks.checked_types(types, self.num_features or None)
        self._ensemble.set_features(replace(self._ensemble.model.features, types=checked or []))

    def get_categories(self) -> Categories:
        """Return the categories of the training frame."""
        return Categories(self.feature_names, self._ensemble.model.features.column_categories)

    def slice(self, begin: int = 0, end: int = 0, step: int = 1) -> "Learner":
        """Return a learner of rounds range(begin, end, step), where an end of 0 means all."""
        part = type(self)()
        part._install(model_of(self).slice(begin, end, step), self._given)
        return part

    def dump_model(
        self,
        fmap: FeatureMap | StrPath | None = None,
        with_stats: bool = False,
        format: str = "text",
    ) -> list[str]:
        """Return each tree as "text", "json" or "dot"."""
        return dump_model(model_of(self), fmap, with_stats, format)

    def save_model(
        self, target: io.Target | None = None, format: str | None = None
    ) -> bytes | None:
        """Save to a path or a stream, as "json" or "ubj"; by default as the file's name says.

        With no target, return the bytes.
        """
        if target is None:
            return self.save_raw(format or "ubj")
        io.write_model(model_of(self), target, format)
        return None

    def save_raw(self, format: str = "ubj") -> bytes:
        """Return the bytes that `save_model` writes."""
        return encode_model(model_of(self), format)

    def load_model(self, source: io.Source) -> None:
        """Load from a path, a stream or bytes. The file's objective and base score replace ours."""
        model = io.read_model(source)
        expected, given = self._ensemble.expected, self._given
        if self._ensemble.fitted:
            given = given.forgetting(self._ensemble.model)
        self._install(model, given.for_model(model))
        self._ensemble.expected = expected

    def __copy__(self) -> "Learner":
        """Share the trees, which never change, rather than write and read them as a pickle does."""
        other = type(self)()
        with self._ensemble.lock:
            other._install(model_of(self).copy(), self._given)
            other._ensemble.original = self._ensemble.original
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "Learner":
        return self.__copy__()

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


# For the packages above. These are functions so that users don't see them on a Learner.


def learner_of(model: BoostedModel, params: Arguments) -> Learner:
    """Return a learner that predicts with a copy of `model`, or trains on from it."""
    learner = Learner()
    learner._install(model.copy(), learner._given.for_model(model))
    learner.set_params(params)
    return learner


def model_of(learner: Learner) -> BoostedModel:
    """Return the model as plain data, to read but not to change."""
    objective, model = learner._configuration().objective, learner._ensemble.model
    model.objective_state = objective.saved_state()
    return model


def metrics_of(learner: Learner) -> Sequence[Metric]:
    """Return what `evaluate` measures."""
    return learner._configuration().metrics
