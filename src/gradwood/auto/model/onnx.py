"""A forest as an ONNX graph, with the operators that every runtime has had for years."""

from collections import defaultdict
from typing import Any

import numpy as np

from gradwood import __version__
from gradwood.boost.model.model import BoostedModel
from gradwood.boost.predictor import Predictor
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, import_extra
from gradwood.trees.tree import LEAF, Tree

_LINKS = {"identity": "Identity", "sigmoid": "Sigmoid", "softmax": "Softmax", "exp": "Exp"}


def write_onnx(forest: Predictor, _suffix: str) -> bytes:
    return to_onnx(forest.model, forest.objective.link_name, forest.base_margin[0])


def to_onnx(model: BoostedModel, link: str | None, base_margin: Array) -> bytes:
    """Return a graph from `features` (rows, features) to `prediction` and `margin`."""
    if not model.trees or link is None:
        raise GradwoodError(
            f"This model ({model.body.booster}, {model.objective}, {len(model.trees)} trees) has "
            "no ONNX form. Export it for XGBoost instead."
        )
    onnx = import_extra("onnx", "onnx", "Exporting to ONNX")
    body = model.tree_body
    helper, floats = onnx.helper, onnx.TensorProto.FLOAT
    lists: dict[str, list[Any]] = defaultdict(list)
    for index, (tree, output) in enumerate(zip(model.trees, body.outputs, strict=True)):
        _add_tree(lists, index, tree, output, body.scales[index] if body.scales else 1)
    nodes = [
        helper.make_node(
            "TreeEnsembleRegressor",
            ["features"],
            ["margin"],
            domain="ai.onnx.ml",
            n_targets=model.n_outputs,
            base_values=base_margin.tolist(),
            **lists,
        )
    ]
    if model.objective == "reg:quantileerror" and model.n_outputs > 1:  # quantiles never cross
        count = helper.make_tensor("count", onnx.TensorProto.INT64, [1], [model.n_outputs])
        nodes += [
            helper.make_node("Constant", [], ["count"], value=count),
            helper.make_node("TopK", ["margin", "count"], ["prediction", "order"], largest=0),
        ]
    else:
        nodes.append(helper.make_node(_LINKS[link], ["margin"], ["prediction"]))
    declare, shape = helper.make_tensor_value_info, ["rows", model.n_outputs]
    inputs = [declare("features", floats, ["rows", model.n_features])]
    outputs = [declare(name, floats, shape) for name in ("prediction", "margin")]
    proto = helper.make_model(
        helper.make_graph(nodes, "gradwood", inputs, outputs),
        opset_imports=[helper.make_opsetid("", 15), helper.make_opsetid("ai.onnx.ml", 2)],
        ir_version=8,
        producer_name="gradwood",
        producer_version=__version__,
    )
    return proto.SerializeToString()


def _add_tree(
    lists: dict[str, list[Any]], index: int, tree: Tree, output: int, scale: float
) -> None:
    nodes = tree.nodes.tolist()
    reached, first_ids, tests, count = [0], {}, {}, 0
    for node in reached:
        left, right, _, threshold, set_start, set_size, *_ = nodes[node]
        codes = tree.categories[set_start : set_start + set_size]
        tests[node] = _bounds_of_runs(codes) if set_size else [threshold]
        first_ids[node] = count
        count += 1 if left == LEAF else len(tests[node])
        reached += [] if left == LEAF else [left, right]

    def add(*values: Any) -> None:
        names = "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids"
        for name, value in zip((*names, "missing_value_tracks_true"), values, strict=True):
            lists[f"nodes_{name}"].append(value)
        lists["nodes_treeids"].append(index)

    for node in reached:
        left, right, feature, _, _, _, default_left, *_ = nodes[node]
        node_id = first_ids[node]
        if left == LEAF:
            add(node_id, "LEAF", 0, 0.0, 0, 0, 0)
            for offset, value in enumerate((tree.values[node] * np.float32(scale)).tolist()):
                names = "treeids", "nodeids", "ids", "weights"
                for name, item in zip(names, (index, node_id, output + offset, value), strict=True):
                    lists[f"target_{name}"].append(item)
            continue
        sides = first_ids[left], first_ids[right]
        for step, bound in enumerate(tests[node]):
            side = step % 2  # below a run of codes is left, and below its end is right
            otherwise = node_id + step + 1 if step + 1 < len(tests[node]) else sides[1 - side]
            takes_missing = int(side != default_left)
            add(node_id + step, "BRANCH_LT", feature, bound, sides[side], otherwise, takes_missing)


def _bounds_of_runs(codes: Array) -> list[float]:
    """Return where each run of consecutive codes begins, and the first code past it.

    The operator has no sets. A chain of BRANCH_EQ would be plainer, but onnxruntime 1.21 to 1.23
    fold such chains into sets, wrongly.
    """
    return np.setxor1d(codes, codes + 1).astype(float).tolist()
