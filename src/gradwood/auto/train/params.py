"""The boosting engine's parameters. Their defaults depend only on the table's shape."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradwood.auto.data import exact_sums
from gradwood.auto.data.baseline import quantile
from gradwood.auto.data.dataset import Rows
from gradwood.auto.data.encoder import Encoding
from gradwood.auto.options.settings import TrainSettings
from gradwood.auto.options.tasks import TASKS
from gradwood.boost.params.constraints import with_feature_indices
from gradwood.runtime.errors import GradwoodError, Option, suggest

# The start of a parameter's name, and a part of the name of each objective or metric that uses it.
_USED_BY = {
    "scale_pos_weight": ("logistic",),
    "huber_slope": ("huber", "mphe"),
    "tweedie_variance_power": ("reg:tweedie",),
    "aft_loss_": ("survival:aft",),
    "lambdarank_": ("rank:",),
    "ndcg_exp_gain": ("rank:",),
    "split_projections": ("multi:", "reg:quantileerror"),
}
# Most rows are soon sure not to be of a class, and then its hessians are tiny.
BY_CLASS = {"lambda": 0.3, "min_child_weight": 0.01}
SUBSAMPLE = 0.8
SAMPLING = ("subsample", "sampling_method", "refit_leaves")
# Splits see the geometric mean of the table's rows and this many. Classes need fewer, since
# rows whose class is certain have next to no gradient.
_SAMPLE_SCALES = {"binary": 20_000, "multiclass": 20_000, "regression": 80_000, "count": 80_000}
_MIN_SHARE, _MAX_SHARE = 0.05, 0.3  # a larger sample saves no more than drawing it costs


def tree_parameters(
    settings: TrainSettings, encoding: Encoding, rows: Rows, for_metric: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the defaults for these rows, overridden by `for_metric` and then by the user's."""
    label, features = encoding.label, encoding.schema.features
    objectives = TASKS[label.task].objectives
    # A lower rate gains a little accuracy for proportionally more rounds, which large jobs feel.
    work = rows.total * (len(label.classes) if label.task == "multiclass" else 1)
    parameters: dict[str, Any] = {
        "objective": objectives[0],
        "eta": 0.05 if work < 100_000 else 0.1 if work < 2_000_000 else 0.2,
        "max_depth": 6,
        "subsample": SUBSAMPLE,
        # Of a handful of features, too small a share would often leave a node nothing useful.
        "colsample_bynode": 0.4 if len(features) >= 8 else 0.7 if len(features) >= 3 else 1.0,
        "lambda": 3.0,
        "min_child_weight": 0.1,
        "seed": settings.seed,
    }
    parameters |= _sampling(settings, label.task, rows.total)
    if label.task == "multiclass":
        parameters |= {"num_class": len(label.classes), **BY_CLASS}
    elif label.task == "quantile":
        parameters["quantile_alpha"] = (0.1, 0.5, 0.9)
    elif label.task == "ranking" and exact_sums.count(
        rows, lambda span: ~np.isin(rows.labels[span], np.arange(32))
    ):
        parameters["ndcg_exp_gain"] = False  # 2 ** label suits only small grades
    parameters |= {**for_metric, **settings.parameters}
    if (objective := parameters["objective"]) not in objectives and not for_metric:
        cause = f"The objective {objective!r} is not valid for "
        advice = f".{suggest(objective, objectives)} Choose from {', '.join(objectives)}."
        raise GradwoodError(cause, Option("task", label.task), advice)
    _refuse_unused(settings, objective)
    if label.task == "survival":
        durations = rows.without_features().sample(10_000).columns["durations"]
        typical = 1.0 if objective == "survival:cox" else quantile(np.abs(durations), 0.5)
        parameters.setdefault("base_score", typical)
    if label.task == "quantile":
        parameters["quantile_alpha"] = sorted(set(parameters["quantile_alpha"]))
    if encoding.offset and "base_score" in parameters:
        parameters["base_score"] = np.subtract(parameters["base_score"], encoding.offset).tolist()
    # The engine's matrix has no names for the constraints to refer to.
    return with_feature_indices(parameters, [feature.name for feature in features])


def may_refit_leaves(settings: TrainSettings) -> bool:
    """Return whether the defaults may choose splits on anything but the gradients themselves."""
    return settings.version > 1 and settings.parameters.get("device", "cpu") == "cpu"


def _sampling(settings: TrainSettings, task: str, n_rows: int) -> dict[str, Any]:
    """Splits need far fewer rows than leaves do, above all if the worst-fitted are among them."""
    share = max(math.sqrt(_SAMPLE_SCALES.get(task, math.inf) / n_rows), _MIN_SHARE)
    is_free = may_refit_leaves(settings) and not settings.parameters.keys() & SAMPLING
    if share > _MAX_SHARE or not is_free:
        return {}
    return dict(zip(SAMPLING, (float(f"{share:.2g}"), "gradient_based", True), strict=True))


def _refuse_unused(settings: TrainSettings, objective: str) -> None:
    in_use = f"{objective} {settings.metric}"
    for name, value in settings.parameters.items():
        if (name, value) == ("split_projections", 0):  # which says how any model is grown
            continue
        for prefix, users in _USED_BY.items():
            if name.startswith(prefix) and not any(user in in_use for user in users):
                raise GradwoodError(
                    f"{name} has no effect with the objective {objective}. Leave it out, or set "
                    "an objective that uses it."
                )
