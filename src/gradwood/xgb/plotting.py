"""Pictures of feature importance and of single trees."""

import io
import json
import warnings
from collections.abc import Mapping
from typing import Any

from gradwood.runtime.errors import GradwoodError, import_extra
from gradwood.runtime.files import StrPath
from gradwood.xgb._core.booster import booster_of
from gradwood.xgb._core.positional import arguments_of, tolerate_positional


@tolerate_positional
def plot_importance(
    booster: Any,
    *,
    ax: Any = None,
    height: float = 0.2,
    xlim: tuple[float, float] | None = None,
    ylim: tuple[float, float] | None = None,
    title: str | None = "Feature importance",
    xlabel: str | None = "Importance score",
    ylabel: str | None = "Features",
    fmap: StrPath = "",
    importance_type: str = "weight",
    max_num_features: int | None = None,
    grid: bool = True,
    show_values: bool = True,
    values_format: str = "{v}",
    **kwargs: Any,
) -> Any:
    """Draw a bar for each feature of a Booster, an estimator or a dict of scores; return the axes.

    Other keywords go to matplotlib's `barh`.
    """
    if isinstance(booster, Mapping):
        scores = booster
    elif hasattr(booster, "save_raw") or hasattr(booster, "get_booster"):
        scores = booster_of(booster).get_score(fmap, importance_type)
    else:
        raise GradwoodError("plot_importance takes a Booster, XGBModel or dict instance.")
    if not scores:
        raise GradwoodError("Booster.get_score() results in empty scores: no tree has a split.")
    for name, limits in (("xlim", xlim), ("ylim", ylim)):
        if limits is not None and not (isinstance(limits, tuple) and len(limits) == 2):
            raise GradwoodError(f"{name} must be a tuple of 2 elements, not {limits!r}.")

    names = sorted(scores, key=scores.__getitem__)[-(max_num_features or 0) :]
    values = [scores[name] for name in names]
    ax = _new_axes() if ax is None else ax
    ax.barh(range(len(names)), values, height=height, align="center", **kwargs)
    if show_values:
        for row, value in enumerate(values):
            label = values_format.format(v=value)
            ax.annotate(label, (value, row), (3, 0), textcoords="offset points", va="center")
    ax.set_yticks(range(len(names)), names, parse_math=False)
    ax.set_xlim(xlim or (min(0, values[0] * 1.1), max(0, values[-1] * 1.1) or None))
    ax.set_ylim(ylim or (-1, len(names)))
    texts = {"title": title, "xlabel": xlabel, "ylabel": ylabel}
    ax.set(**{place: text for place, text in texts.items() if text is not None})
    ax.grid(grid)
    return ax


@tolerate_positional
def to_graphviz(
    booster: Any,
    *,
    fmap: StrPath = "",
    num_trees: int | None = None,
    rankdir: str | None = None,
    yes_color: str | None = None,
    no_color: str | None = None,
    condition_node_params: Mapping[str, Any] | None = None,
    leaf_node_params: Mapping[str, Any] | None = None,
    with_stats: bool = False,
    tree_idx: int = 0,
    **kwargs: Any,
) -> Any:
    """Return tree `tree_idx` as a `graphviz.Source`. Other keywords are attributes of the graph."""
    graphviz = import_extra("graphviz", "graphviz", "Drawing a tree")
    if num_trees is not None:
        warnings.warn("`num_trees` is deprecated: use `tree_idx`.", FutureWarning, stacklevel=3)
        if tree_idx not in (0, num_trees):
            raise GradwoodError("Both `num_trees` and `tree_idx` are given: keep only `tree_idx`.")
        tree_idx = num_trees
    groups = {
        "graph_attrs": {"rankdir": rankdir, **kwargs},
        "edge": {"yes_color": yes_color, "no_color": no_color},
        "condition_node_params": condition_node_params or {},
        "leaf_node_params": leaf_node_params or {},
    }
    style = {
        group: {name: str(value) for name, value in attributes.items() if value is not None}
        for group, attributes in groups.items()
    }
    trees = booster_of(booster).get_dump(fmap, with_stats, f"dot:{json.dumps(style)}")
    if not -len(trees) <= tree_idx < len(trees):
        raise IndexError(f"tree_idx is {tree_idx}, but the model has {len(trees)} trees.")
    return graphviz.Source(trees[tree_idx])


@tolerate_positional
def plot_tree(
    booster: Any,
    *,
    fmap: StrPath = "",
    num_trees: int | None = None,
    rankdir: str | None = None,
    ax: Any = None,
    with_stats: bool = False,
    tree_idx: int = 0,
    **kwargs: Any,
) -> Any:
    """Draw what `to_graphviz` returns on matplotlib axes. It needs Graphviz's `dot` program."""
    graph = to_graphviz(**arguments_of(locals(), "ax", "kwargs"), **kwargs)
    image = import_extra("matplotlib.image", "plot", "Plotting")
    picture = image.imread(io.BytesIO(graph.pipe(format="png")))
    ax = _new_axes() if ax is None else ax
    ax.imshow(picture)
    ax.axis("off")
    return ax


def _new_axes() -> Any:
    return import_extra("matplotlib.pyplot", "plot", "Plotting").subplots()[1]
