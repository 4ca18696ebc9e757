"""A model from LightGBM's text file.

It is no `ModelFormat`, since a `BoostedModel` can't say that a feature's zeros are missing.
"""

import re
from typing import Any, NamedTuple

import numpy as np

from gradwood.boost.formats.lightgbm.categories import Names, names_by_feature
from gradwood.boost.formats.lightgbm.sections import DamageError, count_in, split_sections
from gradwood.boost.formats.lightgbm.trees import ReadTrees, read_trees
from gradwood.boost.model.model import BoostedModel, FeatureInfo
from gradwood.boost.model.tree_ensemble import TreeEnsemble
from gradwood.runtime.errors import GradwoodError

is_lightgbm = re.compile(rb"tree\r?\nversion=").match

_VERSIONS = ("v2", "v3", "v4")
#: For each of LightGBM's objectives, ours with the same link, and the score of a zero margin.
_OBJECTIVES = {
    **dict.fromkeys(("regression", "quantile", "custom"), ("reg:squarederror", 0.0)),
    **dict.fromkeys(("regression_l1", "mape"), ("reg:absoluteerror", 0.0)),
    **dict.fromkeys(("huber", "fair"), ("reg:pseudohubererror", 0.0)),
    **dict.fromkeys(("binary", "multiclassova"), ("binary:logistic", 0.5)),
    **dict.fromkeys(("cross_entropy", "xentropy"), ("reg:logistic", 0.5)),
    **dict.fromkeys(("lambdarank", "rank_xendcg"), ("rank:ndcg", 0.0)),
    "multiclass": ("multi:softprob", 0.0),
    "poisson": ("count:poisson", 1.0),
    "gamma": ("reg:gamma", 1.0),
    "tweedie": ("reg:tweedie", 1.0),
}


class LightGBMModel(NamedTuple):
    model: BoostedModel
    n_classes: int  # 0 unless it is a classifier
    categories: dict[int, Names]  # by feature
    features: ReadTrees


def read_lightgbm(content: bytes, source: str) -> LightGBMModel:
    """`source` names the file in errors."""
    try:
        with np.errstate(over="ignore", invalid="ignore"):  # beyond float32 is infinite
            return _read(content)
    except DamageError as error:
        raise GradwoodError(
            f"Cannot load {source}: {error}. This LightGBM model is cut off or damaged. Copy it "
            "again, or save the model again."
        ) from None
    except GradwoodError as error:
        raise GradwoodError(f"Cannot load {source}: ", error) from None


def _read(content: bytes) -> LightGBMModel:
    header, entries, trailer = split_sections(content)
    if (version := header.get("version", "")) not in _VERSIONS:
        raise GradwoodError(
            f"it has version {version[:20]!r} of LightGBM's format, and gradwood reads v2 to v4. "
            "Upgrade gradwood."
        )
    n_features = count_in(header, "max_feature_idx") + 1
    names, infos = (header.get(key, "").split(" ") for key in ("feature_names", "feature_infos"))
    if not len(set(names) - {""}) == len(names) == len(infos) == n_features:
        raise DamageError(f"it does not name and describe each of its {n_features} features")
    n_outputs = count_in(header, "num_tree_per_iteration")
    if not (entries and n_outputs) or len(entries) % n_outputs:
        raise DamageError(f"its {len(entries)} trees are not whole rounds of {n_outputs}")
    n_rounds = len(entries) // n_outputs
    objective, scale = _objective(header.get("objective", "custom"), n_outputs)
    read = read_trees(entries, n_features, scale / (n_rounds if "average_output" in header else 1))
    for feature in read.zero_is_missing & read.nan_is_not_zero:
        raise GradwoodError(
            f"its trees disagree on whether 0 is missing in {names[feature]!r}. Train all rounds "
            "with the same zero_as_missing."
        )

    is_nameless = names == [f"Column_{index}" for index in range(n_features)]
    types = ["c" if index in read.categorical else "float" for index in range(n_features)]
    bounds = list(range(0, len(entries) + 1, n_outputs))
    ours, score = _OBJECTIVES[objective]
    outputs: dict[str, Any] = {"n_classes" if objective == "multiclass" else "n_targets": n_outputs}
    model = BoostedModel(
        TreeEnsemble(read.trees, list(range(n_outputs)) * n_rounds, bounds),
        ours,
        FeatureInfo(n_features, [] if is_nameless else names, types),
        base_score=np.full(n_outputs, score, np.float32),
        boost_from_average=False,
        **outputs,
    )
    n_classes = n_outputs if objective.startswith("multiclass") else 2 * (objective == "binary")
    return LightGBMModel(model, n_classes, names_by_feature(trailer, infos), read)


def _objective(line: str, n_outputs: int) -> tuple[str, float]:
    """Return the objective's name, and what it multiplies margins by before its link."""
    name, *words = line.split(" ")
    options = dict(word.partition(":")[::2] for word in words)
    if name not in _OBJECTIVES or options.keys() - {"sigmoid", "num_class"}:
        raise GradwoodError(
            f"gradwood can't predict with LightGBM's objective {line[:60]!r}. Use LightGBM, or "
            f"train without reg_sqrt and with one of: {', '.join(_OBJECTIVES)}."
        )
    if name != "custom" and name.startswith("multiclass") != (n_outputs > 1):
        raise DamageError(f"its objective, {name}, does not fit {n_outputs} tree(s) a round")
    try:
        scale = float(options.get("sigmoid", 1))
    except ValueError:
        scale = 0
    if not 0 < scale < np.inf:
        raise DamageError("its sigmoid is not a positive number")
    return name, scale
