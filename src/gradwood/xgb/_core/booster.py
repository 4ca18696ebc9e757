"""Booster: XGBoost's methods over a Learner."""

import copy
import operator
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from gradwood.boost.data.categories import Categories
from gradwood.boost.data.dmatrix import DMatrix, dataset_of
from gradwood.boost.data.match_columns import require_names
from gradwood.boost.engine.predict import PredictionType
from gradwood.boost.formats.table import emit_model
from gradwood.boost.formats.xgboost.dump import FeatureMap, name_and_type
from gradwood.boost.learner import Learner
from gradwood.boost.learner_core import metrics_of, model_of
from gradwood.boost.params.table import Arguments, as_pairs, parse_parameters
from gradwood.boost.trainable import CustomMetric
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, MissingExtraError, suggest
from gradwood.runtime.files import StrPath, atomic_writer
from gradwood.trees.cuda import require_gpu
from gradwood.xgb._core import tree_table
from gradwood.xgb._core.matrices import QuantileDMatrix, check_parameters, exported
from gradwood.xgb._core.positional import tolerate_positional
from gradwood.xgb.config import get_config
from gradwood.xgb.objective import Objective, PlainObjective, with_round

_INPLACE_TYPES = {"value": PredictionType.VALUE, "margin": PredictionType.MARGIN}


class BestRound(ABC):
    """What early stopping leaves in a model's attributes."""

    @abstractmethod
    def attr(self, key: str) -> str | None: ...

    @abstractmethod
    def set_attr(self, **kwargs: Any) -> None: ...

    @property
    def best_iteration(self) -> int:
        """The round, from 0, that early stopping found best."""
        return int(self._left_by_early_stopping("best_iteration"))

    @best_iteration.setter
    def best_iteration(self, iteration: int) -> None:
        self.set_attr(best_iteration=iteration)

    @property
    def best_score(self) -> float:
        """The watched score at `best_iteration`."""
        return float(self._left_by_early_stopping("best_score"))

    @best_score.setter
    def best_score(self, score: float) -> None:
        self.set_attr(best_score=score)

    def _left_by_early_stopping(self, name: str) -> str:
        value = self.attr(name)
        if value is None:
            raise AttributeError(f"`{name}` is only defined when early stopping is used.")
        return value


class Booster(BestRound):
    """A model, as `train` returns it. `learner` is the `gradwood.Learner` behind it."""

    __module__ = "gradwood.xgb.core"  # the name that pickles keep

    def __init__(
        self,
        params: Arguments | None = None,
        cache: Sequence[DMatrix] | None = None,
        model_file: "ModelIn | None" = None,
    ) -> None:
        if isinstance(params, str | os.PathLike):
            raise TypeError(f"To load a model, write Booster(model_file={os.fspath(params)!r}).")
        for data in cache or ():
            require_matrix(data, "Invalid cache item")
        if isinstance(model_file, Booster):
            self.learner: Learner = copy.copy(model_file.learner)
        else:
            self.learner = Learner(cache=cache or ())
            if model_file is not None:
                self.load_model(model_file)
            if model_file is not None and hasattr(model_file, "save_config"):  # XGBoost's Booster
                self.learner.load_config(model_file.save_config())
        settings = get_config()
        inherited = [("nthread", settings["nthread"] or None)]
        if settings["verbosity"] != 1:
            inherited.append(("verbosity", settings["verbosity"]))
        self.learner.set_params(inherited)
        self.learner.set_params(params or ())
        self._fall_back_to_cpu()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._fall_back_to_cpu()

    def _fall_back_to_cpu(self) -> None:
        """As XGBoost does where there is no GPU. The model is the same on either device."""
        given = self.learner.configuration_arguments
        if given.get("device", "cpu") == "cpu":
            return
        try:
            require_gpu()
        except (GradwoodError, MissingExtraError) as error:
            if parse_parameters(given, strict=False).get("fail_on_invalid_gpu_id"):
                raise
            warnings.warn(f"Device is changed from GPU to CPU. {error}", stacklevel=3)
            self.learner.set_param("device", "cpu")

    def copy(self) -> Self:
        """Return a model that trains and changes independently of this one."""
        return copy.deepcopy(self)

    __copy__ = copy

    def reset(self) -> Self:
        """Release what is cached of the training data, and return this Booster."""
        self.learner.reset()
        return self

    def __getitem__(self, val: Any) -> Self:
        """Return a model of one round, or of a slice of them, without `best_iteration`."""
        if val is Ellipsis:
            val = slice(None)
        if isinstance(val, tuple):
            raise GradwoodError("Only supports slicing through 1 dimension: the rounds.")
        if not isinstance(val, slice):
            if not isinstance(val, int | np.integer):
                raise TypeError(f"Expecting an int or a slice of rounds, got {type(val).__name__}.")
            val = slice(val, val + 1)
        begin, end = operator.index(val.start or 0), operator.index(val.stop or 0)
        step = 1 if val.step is None else operator.index(val.step)
        if min(begin, end) < 0 or step < 1:
            raise GradwoodError("Invalid slice: it needs begin >= 0, end >= 0 and step >= 1.")
        if val.stop is not None and end < begin:
            raise GradwoodError(f"Invalid slice [{begin}:{end}]: it ends before it begins.")
        if begin == end != 0:
            raise GradwoodError("Empty slice is not allowed.")
        part = object.__new__(type(self))
        part.learner = self.learner.slice(begin, end, step)
        return part

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(self.num_boosted_rounds()))

    def set_param(self, params: Arguments | str, value: Any = None) -> None:
        """Set parameters from a dict or a list of pairs, or one by name.

        `eval_metric` adds to the metrics in use, which in a trained model include the default.
        """
        pairs = [(params, value)] if isinstance(params, str) else as_pairs(params)
        if self.num_boosted_rounds() and dict(pairs).get("eval_metric"):
            in_use = self.learner.parameters["eval_metric"]
            in_use = in_use or [each.name for each in metrics_of(self.learner)]
            pairs.insert(0, ("eval_metric", in_use))
        self.learner.set_params(pairs)
        self._fall_back_to_cpu()

    def save_config(self) -> str:
        """Return all parameters as JSON."""
        return self.learner.save_config()

    def load_config(self, config: str) -> None:
        """Take the parameters from what `save_config` returned."""
        self.learner.load_config(config)
        self._fall_back_to_cpu()

    def attr(self, key: str) -> str | None:
        """Return an attribute, or None if there is none of that name."""
        return self.learner.get_attr(key)

    def attributes(self) -> dict[str, str | None]:
        """Return all attributes, which are text that is saved with the model."""
        return {name: self.attr(name) for name in self.learner.attr_names}

    def set_attr(self, **kwargs: Any) -> None:
        """Set attributes. None deletes one."""
        for name, value in kwargs.items():
            self.learner.set_attr(name, value)

    @property
    def feature_names(self) -> list[str] | None:
        return self.learner.feature_names

    @feature_names.setter
    def feature_names(self, names: Sequence[str] | None) -> None:
        self.learner.feature_names = names

    @property
    def feature_types(self) -> list[str] | None:
        return self.learner.feature_types

    @feature_types.setter
    def feature_types(self, types: Sequence[str] | None) -> None:
        self.learner.feature_types = types

    def get_categories(self, export_to_arrow: bool = False) -> Categories:
        """Return the categories of the frame that the model was trained on."""
        return exported(self.learner.get_categories(), export_to_arrow)

    def num_boosted_rounds(self) -> int:
        return self.learner.boosted_rounds

    def num_features(self) -> int:
        return self.learner.num_features

    def update(
        self, dtrain: DMatrix, iteration: int, fobj: Objective | PlainObjective | None = None
    ) -> None:
        """Train for one round, with a custom objective if `fobj` is given."""
        check_trainable(self, dtrain)
        objective = None if fobj is None else partial(with_round(fobj), iteration)
        self.learner.update_one_iter(iteration, dtrain, objective)

    @tolerate_positional
    def boost(
        self,
        dtrain: DMatrix,
        iteration: int,
        *,
        grad: Any = None,
        hess: Any = None,
        fobj: Objective | PlainObjective | None = None,
    ) -> None:
        """Train for one round on the given gradients and hessians, or on those of `fobj`."""
        check_trainable(self, dtrain)
        if not (grad is None) == (hess is None) == (fobj is not None):
            raise GradwoodError("Provide either the objective `fobj`, or both `grad` and `hess`.")
        if fobj is None:
            self.learner.boost_one_iter(iteration, dtrain, grad, hess)
        else:
            self.update(dtrain, iteration, fobj)

    def eval_set(
        self,
        evals: Sequence[tuple[DMatrix, str]],
        iteration: int = 0,
        feval: CustomMetric | None = None,
        output_margin: bool = True,
    ) -> str:
        r"""Return a line such as "[3]\ttrain-rmse:1.35", with `feval`'s scores at its end."""
        check_evals(evals)
        matrices, names = [data for data, _ in evals], [name for _, name in evals]
        line = self.learner.eval_one_iter(iteration, matrices, names)
        if feval is not None:
            for data, name in evals:
                scores = feval(self.predict(data, output_margin=output_margin), data)
                for metric, score in scores if isinstance(scores, list) else [scores]:
                    line += f"\t{name}-{metric}:{score:f}"
        return line

    def eval(self, data: DMatrix, name: str = "eval", iteration: int = 0) -> str:
        """Return `eval_set`'s line for one matrix."""
        return self.eval_set([(data, name)], iteration)

    @tolerate_positional
    def predict(
        self,
        data: DMatrix,
        *,
        output_margin: bool = False,
        pred_leaf: bool = False,
        pred_contribs: bool = False,
        approx_contribs: bool = False,
        pred_interactions: bool = False,
        validate_features: bool = True,
        training: bool = False,
        iteration_range: tuple[int, int] = (0, 0),
        strict_shape: bool = False,
    ) -> Array:
        """Predict with the rounds in the half-open `iteration_range`; (0, 0) means all of them.

        All rounds are used even after early stopping. Contributions have the bias last.
        """
        require_matrix(data, "Expecting data to be a DMatrix object")
        types, approximate = PredictionType, approx_contribs
        requested = {
            types.MARGIN: output_margin,
            types.LEAF: pred_leaf,
            types.APPROX_CONTRIBUTION if approximate else types.CONTRIBUTION: pred_contribs,
            types.APPROX_INTERACTION if approximate else types.INTERACTION: pred_interactions,
        }
        kind, *others = [kind for kind, flag in requested.items() if flag] or [types.VALUE]
        if others:
            raise GradwoodError("One type of prediction at a time.")
        if validate_features:
            require_names(dataset_of(data).features, self.feature_names)
        begin, end = iteration_range
        options = {"validate_features": validate_features, "strict_shape": strict_shape}
        return self.learner.predict(data, kind, begin, end, training, **options)

    @tolerate_positional
    def inplace_predict(
        self,
        data: Any,
        *,
        iteration_range: tuple[int, int] = (0, 0),
        predict_type: str = "value",
        missing: float = np.nan,
        validate_features: bool = True,
        base_margin: Any = None,
        strict_shape: bool = False,
    ) -> Array:
        """Predict a "value" or a "margin" straight from an array, a sparse matrix or a frame."""
        kind = _INPLACE_TYPES.get(predict_type)
        if kind is None:
            raise GradwoodError(f"predict_type must be 'value' or 'margin', not {predict_type!r}.")
        begin, end = iteration_range
        return self.learner.inplace_predict(
            data,
            kind,
            missing,
            begin,
            end,
            base_margin=base_margin,
            validate_features=validate_features,
            strict_shape=strict_shape,
        )

    def save_model(self, fname: StrPath) -> None:
        """Save as JSON if the name ends in .json, or else as UBJSON. XGBoost reads both."""
        if fname is None:  # the learner would return the bytes, and nothing would be saved
            raise TypeError("save_model needs a path. For the bytes, call save_raw.")
        self.learner.save_model(fname)

    def save_raw(self, raw_format: str = "ubj") -> bytearray:
        """Return the model as "ubj" or "json" bytes."""
        content = bytearray()
        emit_model(model_of(self.learner), raw_format, content.extend)
        return content

    def load_model(self, fname: "ModelIn") -> None:
        """Load a JSON or UBJSON model from a path or from bytes, or another Booster's."""
        self.learner.load_model(fname)

    def get_dump(
        self, fmap: StrPath = "", with_stats: bool = False, dump_format: str = "text"
    ) -> list[str]:
        """Return each tree as "text", "json" or "dot"."""
        return self.learner.dump_model(_feature_map(fmap), with_stats, dump_format)

    def dump_model(
        self, fout: Any, fmap: StrPath = "", with_stats: bool = False, dump_format: str = "text"
    ) -> None:
        """Write `get_dump` to a path or a text stream. It is for reading, and can't be loaded."""
        trees = self.get_dump(fmap, with_stats, dump_format)
        if dump_format == "json":
            text = "[\n" + ",\n".join(trees) + "\n]"
        else:
            text = "".join(f"booster[{index}]:\n{tree}" for index, tree in enumerate(trees))
        if isinstance(fout, str | os.PathLike):
            with atomic_writer(os.path.expanduser(fout)) as stream:
                stream.write(text.encode())
        else:
            fout.write(text)

    def get_fscore(self, fmap: StrPath = "") -> dict[str, Any]:
        """Return how many splits use each feature."""
        return self.get_score(fmap, "weight")

    def get_score(self, fmap: StrPath = "", importance_type: str = "weight") -> dict[str, Any]:
        """Return each used feature's weight, gain, cover, total_gain or total_cover."""
        names, _ = self._describe_features(fmap)
        scores = self.learner.calc_feature_score(importance_type)
        return {names[feature]: scores[feature] for feature in sorted(scores)}

    def trees_to_dataframe(self, fmap: StrPath = "") -> Any:
        """Return a pandas frame of all nodes. A leaf's value is in the column Gain."""
        return tree_table.node_table(model_of(self.learner), *self._describe_features(fmap))

    def get_split_value_histogram(
        self, feature: str, fmap: StrPath = "", bins: int | None = None, as_pandas: bool = True
    ) -> Any:
        """Return a histogram of the thresholds at which trees split on a feature."""
        names, _ = self._describe_features(fmap)
        if feature not in names:  # XGBoost gives an empty table
            warnings.warn(
                f"No feature is named {feature!r}.{suggest(str(feature), names)}", stacklevel=2
            )
        index = names.index(feature) if feature in names else None
        return tree_table.threshold_histogram(model_of(self.learner), index, bins, as_pandas)

    def _describe_features(self, fmap: StrPath) -> tuple[list[str], list[str]]:
        """Return a name and a type for every feature."""
        model, given = model_of(self.learner), _feature_map(fmap)
        pairs = [name_and_type(index, model, given) for index in range(model.n_features)]
        return [name for name, _ in pairs], [kind for _, kind in pairs]


ModelIn = StrPath | bytes | bytearray | Booster


def booster_of(model: Any) -> Booster:
    """Return a Booster, or the one inside a fitted estimator. One of XGBoost's is copied."""
    booster = model.get_booster() if callable(getattr(model, "get_booster", None)) else model
    if not hasattr(booster, "save_raw"):
        raise TypeError(
            f"Expecting a Booster or an estimator with get_booster(), got {type(model).__name__}."
        )
    return booster if isinstance(booster, Booster) else Booster(model_file=booster)


def is_linear(booster: Booster) -> bool:
    return booster.learner.parameters["booster"] == "gblinear"


def rounds_to_use(booster: Booster, iteration_range: tuple[int, int] | None) -> tuple[int, int]:
    """Return the rounds that an estimator predicts with: up to the best, unless an end is given."""
    if iteration_range is not None and iteration_range[1] != 0:
        return iteration_range
    best = booster.attr("best_iteration")
    if best is None or is_linear(booster):
        return iteration_range or (0, 0)
    return iteration_range[0] if iteration_range else 0, int(best) + 1


def check_trainable(booster: Booster, dtrain: DMatrix) -> None:
    """Refuse what is not a matrix, or was made for other parameters."""
    require_matrix(dtrain, "Invalid training matrix")
    if isinstance(dtrain, QuantileDMatrix):
        check_parameters(dtrain, booster.learner.parameters)


def check_evals(evals: Sequence[tuple[DMatrix, str]]) -> None:
    """Refuse anything but pairs of a matrix and its name."""
    for pair in evals:
        match pair:
            case (DMatrix(), str()):
                continue
        raise TypeError("Invalid type for the `evals`: give a list of (DMatrix, name).")


def require_matrix(data: Any, complaint: str) -> None:
    """Refuse an array or a frame where a matrix is due."""
    if not isinstance(data, DMatrix):
        raise TypeError(f"{complaint}: got {type(data).__name__}. Wrap it in xgb.DMatrix.")


def _feature_map(path: StrPath | None) -> FeatureMap:
    try:
        return FeatureMap.load(os.path.expanduser(path)) if path else FeatureMap()
    except OSError as error:
        raise GradwoodError(f"Can't open the feature map {path}: {error.strerror}.") from None
