"""A forest as an ONNX graph, with the operators that every runtime has had for years."""

from collections import defaultdict
from typing import Any

import numpy as np

from gradwood import __version__
from gradwood.auto.model.exports.onnx_columns import Graph, features_from_columns
from gradwood.auto.model.gw_file import Contents
from gradwood.boost.model.model import BoostedModel
from gradwood.boost.predictor import Predictor
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, import_extra
from gradwood.trees.tree import LEAF, Tree

_LINKS = {"identity": "Identity", "sigmoid": "Sigmoid", "softmax": "Softmax", "exp": "Exp"}


def write_onnx(forest: Predictor, _suffix: str) -> bytes:
    return to_onnx(forest.model, forest.objective.link_name, forest.base_margin[0])


def write_onnx_from_columns(forest: Predictor, contents: Contents) -> bytes:
    """Return a graph from the user's columns. For classes it has the predicted `label` too."""
    encoding, derived = contents.encoding, contents.blend.first.derived
    graph = Graph(import_extra("onnx", "onnx", "Exporting to ONNX"), set(encoding.schema.layout))
    features, link = features_from_columns(graph, encoding, derived), forest.objective.link_name
    exposure = None
    if encoding.exposure is not None:
        exposure = graph.cast(graph.input(encoding.exposure.name, "DOUBLE"), "FLOAT")
    outputs = _add_forest(graph, features, forest.model, link, forest.base_margin[0], exposure)
    if classes := encoding.label.classes:
        prediction = outputs[0].name
        if len(classes) > 2:
            index = graph.add("ArgMax", prediction, axis=1)
        else:  # the prediction is the second class's probability, whichever is positive
            cut = np.float32(0.5 if contents.threshold is None else contents.threshold)
            test = ("LessOrEqual", 1 - cut) if not encoding.positive else ("GreaterOrEqual", cut)
            is_positive = graph.add(test[0], prediction, test[1])
            index = graph.cast(
                is_positive if encoding.positive else graph.add("Not", is_positive), "INT64"
            )
        names = np.array(classes, object if isinstance(classes[0], str) else None)
        element = graph.onnx.helper.np_dtype_to_tensor_dtype(names.dtype)
        label = graph.add("Gather", names, index, out="label")
        outputs.append(graph.onnx.helper.make_tensor_value_info(label, element, ["rows", 1]))
    return _serialized(graph, outputs)


def to_onnx(model: BoostedModel, link: str | None, base_margin: Array) -> bytes:
    """Return a graph from `features` (rows, features) to `prediction` and `margin`."""
    graph = Graph(onnx := import_extra("onnx", "onnx", "Exporting to ONNX"), set())
    shape = ["rows", model.n_features]
    graph.inputs.append(
        onnx.helper.make_tensor_value_info("features", onnx.TensorProto.FLOAT, shape)
    )
    return _serialized(graph, _add_forest(graph, "features", model, link, base_margin))


def _add_forest(
    graph: Graph,
    features: str,
    model: BoostedModel,
    link: str | None,
    base_margin: Array,
    factor: str | None = None,
) -> list[Any]:
    """Return the declarations of `prediction`, which is times any `factor`, and of `margin`."""
    if not model.trees or link is None:
        raise GradwoodError(
            f"This model ({model.body.booster}, {model.objective}, {len(model.trees)} trees) has "
            "no ONNX form. Export it for XGBoost instead."
        )
    body, helper = model.tree_body, graph.onnx.helper
    lists: dict[str, Any] = defaultdict(list)
    for index, (tree, output) in enumerate(zip(model.trees, body.outputs, strict=True)):
        _add_tree(lists, index, tree, output, body.scales[index] if body.scales else 1)
    lists |= {"n_targets": model.n_outputs, "base_values": base_margin.tolist()}
    margin = graph.add(
        "TreeEnsembleRegressor", features, out="margin", domain="ai.onnx.ml", **lists
    )
    if model.objective == "reg:quantileerror" and model.n_outputs > 1:  # quantiles never cross
        prediction = graph.add(
            "TopK", margin, np.array([model.n_outputs], np.int64), out="prediction", largest=0
        )
        graph.nodes[-1].output.append(graph.name("order"))
    elif factor is None:
        prediction = graph.add(_LINKS[link], margin, out="prediction")
    else:
        prediction = graph.add("Mul", graph.add(_LINKS[link], margin), factor, out="prediction")
    floats, shape = graph.onnx.TensorProto.FLOAT, ["rows", model.n_outputs]
    return [helper.make_tensor_value_info(name, floats, shape) for name in (prediction, margin)]


def _serialized(graph: Graph, outputs: list[Any]) -> bytes:
    helper = graph.onnx.helper
    proto = helper.make_model(
        helper.make_graph(graph.nodes, "gradwood", graph.inputs, outputs),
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
