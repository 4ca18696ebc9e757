"""Learner, the engine's public class: training runs, and access to the model and its files."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from gradwood import loop
from gradwood.boost.data import field_checks
from gradwood.boost.data.categories import Categories
from gradwood.boost.data.dmatrix import DMatrix, dataset_of
from gradwood.boost.formats import io
from gradwood.boost.formats.table import encode_model
from gradwood.boost.formats.xgboost import config_file
from gradwood.boost.formats.xgboost.dump import FeatureMap, dump_model
from gradwood.boost.learner_core import LearnerCore, model_of
from gradwood.boost.model.model import BoostedModel
from gradwood.boost.objectives.base import ObjectiveTask
from gradwood.boost.params.table import Arguments
from gradwood.boost.trainable import Boosting, CustomMetric, Evals, RoundObjective
from gradwood.runtime.arrays import Array
from gradwood.runtime.files import StrPath

__all__ = ["Learner", "learner_of", "model_of"]


class Learner(LearnerCore):
    """Boosted trees or a boosted linear model, with XGBoost's parameters and model file.

    Margins are kept for the matrices in `cache`, and for any that is trained or evaluated on, for
    as long as the matrix lives. Any number of threads may predict at once.

    Inside `gradwood.distributed()`, every worker trains and evaluates together, on its rows.
    """

    __module__ = "gradwood"  # the name that pickles keep

    def __repr__(self) -> str:
        model = self._ensemble.model
        return f"<Learner of {model.n_rounds} rounds on {model.n_features} features>"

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

    def save_config(self) -> str:
        """Return all parameters as JSON."""
        return config_file.write_config(self._configuration(), self._given.parsed, model_of(self))

    def load_config(self, config: str | bytes) -> None:
        """Set the parameters that gradwood's or XGBoost's `save_config` wrote."""
        loaded = config_file.read_config(config, self._ensemble.fitted)
        self._given = self._given.without(["eval_metric", "updater"]).updated(loaded)
        self._current = None

    @property
    def groups(self) -> int:
        """The number of outputs: classes, targets or quantiles."""
        return model_of(self).n_outputs

    @property
    def num_features(self) -> int:
        return self._ensemble.model.n_features

    @property
    def task(self) -> ObjectiveTask:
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
        self, target: io.ModelTarget | None = None, format: str | None = None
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

    def load_model(self, source: io.ModelSource) -> None:
        """Load from a path, a stream or bytes. The file sets the objective and the base score."""
        model = io.read_model(source)
        expected, given = self._ensemble.expected, self._given
        if self._ensemble.fitted:
            given = given.without_model(self._ensemble.model)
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


def learner_of(model: BoostedModel, params: Arguments) -> Learner:
    """Return a learner that predicts with a copy of `model`, or trains on from it."""
    learner = Learner()
    learner._install(model.copy(), learner._given.for_model(model))
    learner.set_params(params)
    return learner
