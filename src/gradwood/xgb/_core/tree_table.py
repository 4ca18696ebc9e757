"""A model's nodes as a table, and the spread of one feature's thresholds."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from gradwood.boost.formats.xgboost.dump import branches
from gradwood.boost.model.model import BoostedModel
from gradwood.boost.model.tree_ensemble import TreeEnsemble, reachable_nodes
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.tree import LEAF, Tree

_COLUMNS = {
    "Tree": "Int64",
    "Target": "Int64",
    "Node": "Int64",
    "ID": "string",
    "Feature": "string",
    "Split": "Float64",
    "Yes": "string",
    "No": "string",
    "Missing": "string",
    "Gain": "Float64",
    "Cover": "Float64",
    "Category": "object",
}


def frame_or_plain(table: Any, as_pandas: bool, columns: list[str] | None = None) -> Any:
    """Return a table as a frame, if that is wanted and pandas is installed."""
    if not (as_pandas and find_spec("pandas")):
        return table
    import pandas as pd

    return pd.DataFrame(table, columns=columns)


def node_table(model: BoostedModel, names: Sequence[str], types: Sequence[str]) -> Any:
    """Return a pandas row for each split, and for each output of each leaf."""
    import pandas as pd

    if not isinstance(body := model.body, TreeEnsemble):
        raise GradwoodError(
            "This method is not defined for Booster type gblinear: it has no trees."
        )
    rows = [
        row
        for number, (tree, output) in enumerate(zip(body.trees, body.outputs, strict=True))
        for row in _rows(tree, number, output, names, types)
    ]
    cells = {name: [row.get(name) for row in rows] for name in _COLUMNS}
    return pd.DataFrame({name: pd.Series(cells[name], dtype=_COLUMNS[name]) for name in cells})


def _rows(
    tree: Tree, number: int, output: int, names: Sequence[str], types: Sequence[str]
) -> Iterator[dict[str, Any]]:
    nodes, vector = tree.nodes.tolist(), tree.values.shape[1] > 1
    for index in sorted(reachable_nodes(tree)):
        left, right, feature, threshold, start, size, default_left, gain, cover = nodes[index]
        row = {"Tree": number, "Node": index, "ID": f"{number}-{index}", "Cover": cover}
        if left == LEAF:
            for target, value in enumerate(tree.values[index].tolist(), output):
                yield row | {"Target": target, "Feature": "Leaf", "Gain": value}
            continue
        yes, no, missing = branches(left, right, default_left, size > 0, types[feature])
        if size:
            row["Category"] = tree.categories[start : start + size].tolist()
        elif types[feature] != "i":
            row["Split"] = threshold
        yield row | {
            "Target": None if vector else output,
            "Feature": names[feature],
            "Yes": f"{number}-{yes}",
            "No": f"{number}-{no}",
            "Missing": f"{number}-{missing}",
            "Gain": gain,
        }


def threshold_histogram(
    model: BoostedModel, feature: int | None, bins: int | None, as_pandas: bool
) -> Any:
    """Return the upper edge and the count of each bin that holds any of a feature's thresholds."""
    thresholds: list[float] = []
    for tree in model.body.trees:
        nodes = tree.nodes[reachable_nodes(tree)]
        splits = nodes[(nodes["left"] != LEAF) & (nodes["feature"] == feature)]
        if splits["set_size"].any():
            raise GradwoodError("A split value histogram doesn't support categorical splits.")
        thresholds += splits["threshold"].tolist()
    distinct = len(set(thresholds))
    counts, edges = np.histogram(
        thresholds, max(1, distinct if bins is None else min(bins, distinct))
    )
    table = np.column_stack([edges[1:], counts])[counts > 0]
    return frame_or_plain(table, as_pandas, ["SplitValue", "Count"])
