"""From parameters to what the grower takes."""

import warnings
from collections.abc import Sequence
from itertools import chain

import numpy as np

from gradwood.boost.data.dataset import Dataset
from gradwood.boost.model.model import FeatureInfo
from gradwood.boost.params.constraints import with_feature_indices
from gradwood.boost.params.resolved import Configuration
from gradwood.metrics import Labels
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import current
from gradwood.trees.grow.settings import MIN_GAIN, GrowthSettings

_GROWERS = ("grow_quantile_histmaker", "grow_histmaker", "grow_colmaker")
_REVISERS = ("refresh", "prune")
_SAMPLING = ("subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode")
_LIMITS = ("max_depth", "max_leaves", "max_cat_to_onehot", "max_cat_threshold", "max_thresholds")
_SAME_NAMES = ("gamma", "min_child_weight", "min_data_in_leaf", *_SAMPLING, *_LIMITS)
_SMALL_SPREAD = 0.125


def growth_settings(
    configuration: Configuration, features: FeatureInfo, data: Dataset
) -> GrowthSettings:
    values = with_feature_indices(configuration.values, features.names)
    weights = data.fields.get("feature_weights")
    if weights is not None and (len(weights) != features.count or not weights.any()):
        raise GradwoodError(
            f"feature_weights must have one entry for each of the {features.count} features, "
            f"not all zero; it has {len(weights)}, of which {(weights > 0).sum()} are above zero."
        )
    if values["split_projections"] and any(values["monotone_constraints"]):
        raise GradwoodError(
            "split_projections cannot keep to monotone_constraints. Leave one of them out."
        )
    return GrowthSettings(
        eta=values["eta"] / values["num_parallel_tree"],
        **{name: values[name] for name in _SAME_NAMES},
        reg_lambda=values["lambda"],
        reg_alpha=values["alpha"],
        leafwise=values["grow_policy"] == "lossguide",
        max_delta_step=configuration.max_delta_step,
        gradient_sampling=values["sampling_method"] == "gradient_based" and values["subsample"] < 1,
        refit_leaves=values["refit_leaves"],
        split_projections=values["split_projections"],
        min_gain=data.labels.among(current()).derive(_min_gain),
        monotone=_directions(values["monotone_constraints"], features),
        interactions=_interactions(values["interaction_constraints"], features.count),
        feature_weights=() if weights is None else tuple(weights.tolist()),
        counted_rows=_weighted_rows(data) if values["min_data_in_leaf"] else None,
    )


def _weighted_rows(data: Dataset) -> Array | None:
    """Return which rows have weight. Gradients can't tell, since a well-fitted row's may be 0."""
    no_values = np.empty((data.n_rows, 0))  # a custom objective needs no labels
    weights = Labels(no_values, data.labels.weights, data.labels.groups).row_weights
    return weights > 0 if weights.size else None


def _min_gain(labels: Labels) -> float:
    """Gains go with the square of the labels' unit, so a fixed floor would bar tiny ones."""
    values = labels.values
    local = () if values is None or not values.size else (float(values.min()), float(values.max()))
    ends = [end for each in labels.workers.gather(local) for end in each]
    spread = max(ends, default=0) - min(ends, default=0)
    return MIN_GAIN * (spread / _SMALL_SPREAD) ** 2 if 0 < spread < _SMALL_SPREAD else MIN_GAIN


def _directions(signs: Sequence[int], features: FeatureInfo) -> tuple[int, ...]:
    if len(signs) > features.count:
        raise GradwoodError(
            f"monotone_constraints has {len(signs)} entries, and the data has "
            f"{features.count} features. Give at most one for each."
        )
    for feature, sign in enumerate(signs):
        if sign and features.types[feature : feature + 1] == ["c"]:
            warnings.warn(
                f"monotone_constraints is not used for feature {feature}: categories have no "
                "order. Make it a number, or set its entry to 0.",
                UserWarning,
                stacklevel=2,
            )
    return (*signs, *[0] * (features.count - len(signs))) if any(signs) else ()


def _interactions(groups: Sequence[Sequence[int]], n_features: int) -> tuple[tuple[int, ...], ...]:
    for feature in chain(*groups):
        if not 0 <= feature < n_features:
            raise GradwoodError(
                f"interaction_constraints has the feature {feature}, but features are numbered "
                f"from 0 to {n_features - 1}."
            )
    return tuple(map(tuple, groups))


def revising_steps(configuration: Configuration) -> tuple[str, ...]:
    """Return the updaters that follow growth, or that take its place when a model is updated."""
    steps = configuration.values["updater"]
    updating = configuration.values["process_type"] == "update"
    if not updating and steps and steps[0] in _GROWERS:
        steps = steps[1:]
    elif updating != bool(steps):
        steps = (None,)
    if any(step not in _REVISERS for step in steps):
        raise GradwoodError(
            f"updater={','.join(configuration.values['updater'])!r} doesn't suit process_type="
            f"{configuration.values['process_type']!r}. To grow trees, leave it out or start it "
            f"with {_GROWERS[0]}. To revise a model's trees, set process_type='update' and list "
            "only refresh and prune."
        )
    return steps
