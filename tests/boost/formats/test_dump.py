import json
import re
from dataclasses import replace

import numpy as np
import pytest
from trees.random_trees import N_FEATURES, random_tree

from gradwood.boost.formats.table import decode_model
from gradwood.boost.formats.xgboost.dump import FeatureMap, dump_model
from gradwood.boost.model.model import BoostedModel, FeatureInfo
from gradwood.boost.model.tree_ensemble import TreeEnsemble
from gradwood.runtime.errors import GradwoodError

DOT_OPTIONS = {
    "edge": {"yes_color": "green", "no_color": "#123456"},
    "graph_attrs": {"rankdir": "LR", "bgcolor": "grey"},
    "condition_node_params": {"shape": "box", "fillcolor": "red"},
    "leaf_node_params": {"style": "filled"},
}


def trained(xgboost, params, n_targets=1, **described):
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=300), rng.integers([5, 2, 9], size=(300, 3))]
    y = x[:, 0] + 2 * (x[:, 1] % 2) + 3 * x[:, 2] + 2 * (x[:, 3] > 4)
    x[rng.random(x.shape) < 0.1] = np.nan
    labels = y[:, None] * np.arange(1, n_targets + 1)
    return xgboost.train(
        params, xgboost.DMatrix(x, labels, enable_categorical=True, **described), 2
    )


def one_tree(n_leaves, **options):
    tree = random_tree(np.random.default_rng(0), n_leaves, **options)
    return BoostedModel(TreeEnsemble([tree]), features=FeatureInfo(N_FEATURES))


@pytest.mark.parametrize("with_stats", [False, True])
@pytest.mark.parametrize("format", ["text", "json", "dot", f"dot:{json.dumps(DOT_OPTIONS)}"])
def test_dumps_are_xgboost_s(xgboost34, format, with_stats):
    described = {"feature_names": ["é", "c", "i", "n"], "feature_types": ["q", "c", "i", "int"]}
    boosters = [
        trained(xgboost34, {"max_depth": 4}, **described),
        trained(xgboost34, {"multi_strategy": "multi_output_tree"}, n_targets=2),
        trained(xgboost34, {"tree_method": "exact", "gamma": 20}),
        trained(xgboost34, {"gamma": 1e9}),
    ]
    for booster in boosters:
        ours = dump_model(decode_model(booster.save_raw()), None, with_stats, format)
        assert ours == booster.get_dump(with_stats=with_stats, dump_format=format)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("format", ["text", "json"])
@pytest.mark.parametrize("name", ["gbtree", "gblinear"])
def test_with_a_feature_map_from_a_file(xgboost, tmp_path, name, format):
    path = tmp_path / "featmap.txt"
    path.write_text("0\tage\tq\n1\tkids\tint\n2\towner\ti\n3\tscore\tfloat\n")
    booster = trained(xgboost, {"booster": name}, n_targets=2)
    model, expected = decode_model(booster.save_raw()), booster.get_dump(path, dump_format=format)
    assert dump_model(model, path, format=format) == expected
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert dump_model(model, FeatureMap.load(path), format=format) == expected


def test_names_stay_text():
    name = 'a" ]\n9 [ label=\\N\t&lt; inf\\'
    model = replace(one_tree(2), features=FeatureInfo(N_FEATURES, [name] * N_FEATURES))
    assert json.loads(dump_model(model, format="json")[0])["split"] == name
    assert len(dump_model(model)[0].splitlines()) == 3
    options = {"leaf_node_params": {"x] y": name}}
    dot = dump_model(model, format=f"dot:{json.dumps(options)}")[0]
    outside_strings = re.sub(r'"(\\.|[^"\\])*"', "", dot)
    assert re.findall(r"^ *(\d) \[", outside_strings, re.MULTILINE) == ["0", "1", "2"]
    assert outside_strings.count("]") == 6
    assert "\\\\N" in dot and "&amp;lt;" in dot


def test_a_tree_deeper_than_python_s_stack_is_dumped():
    assert dump_model(one_tree(1200, chain=True), format="json")[0].count("nodeid") == 2399


def test_infinite_thresholds_are_read_back_from_json():
    model = replace(one_tree(2), features=FeatureInfo(N_FEATURES, types=["int"] * N_FEATURES))
    model.trees[0].nodes[["threshold", "set_size"]][0] = -np.inf, 0
    assert json.loads(dump_model(model, format="json")[0])["split_condition"] == -np.inf


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0\ta\tq\n2\tb\tq", "line 2: The next feature has index 1, not 2"),
        ("0\ta\tnumber", "line 1: Feature 'a' has the type 'number'"),
        ("a,q", "line 1: Expected an index"),
    ],
)
def test_a_bad_feature_map_is_refused(tmp_path, text, message):
    (tmp_path / "map").write_text(text)
    with pytest.raises(GradwoodError, match=message):
        FeatureMap.load(tmp_path / "map")


@pytest.mark.parametrize(
    ("format", "message"),
    [("xml", "Unknown dump format"), ("dot:[", "JSON objects"), ('dot:{"edges":{}}', "'edge'")],
)
def test_a_bad_format_is_refused(format, message):
    with pytest.raises(GradwoodError, match=message):
        dump_model(one_tree(2), format=format)


def test_a_path_is_not_taken_for_a_list_of_names():
    with pytest.raises(TypeError, match=r"FeatureMap\.load"):
        FeatureMap("features.txt")
