import copy
import gzip
import json
import pickle
import struct
import tracemalloc
import warnings
from dataclasses import replace
from functools import reduce
from operator import getitem

import numpy as np
import pandas as pd
import pytest
from trees.random_trees import N_FEATURES, random_rows, random_tree

from gradwood import xgb
from gradwood.boost.formats.table import decode_model, encode_model
from gradwood.boost.formats.xgboost import json_text, ubjson
from gradwood.boost.formats.xgboost.dump import dump_model
from gradwood.boost.model.linear import LinearModel
from gradwood.boost.model.model import BoostedModel, FeatureInfo
from gradwood.boost.model.tree_ensemble import TreeEnsemble
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.predict import simd
from gradwood.trees.predict.simd_plan import plan_simd
from gradwood.trees.tree import LEAF

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")

FORMATS = ("json", "ubj")
KINDS = ["plain", "shuffled", "pruned", "dart", "linear", "vector", "vector pruned shuffled"]
BLOCK_NODES = "gradwood.boost.formats.xgboost.trees.BLOCK_NODES"
TYPES = ["q", "float", "q", "q", "c", "c"]


def random_model(kind="plain", n_leaves=12):
    rng = np.random.default_rng(0)
    width = 2 if "vector" in kind else 1
    trees = [random_tree(rng, n, width, shuffle="shuffled" in kind) for n in (n_leaves, 1, 5, 9)]
    if "pruned" in kind:
        trees[0].nodes["left"][1:3] = LEAF
        trees[0].values[1:3] = 0.25
    layout = ([0, 0, 0, 0], [0, 1, 2, 3, 4]) if width == 2 else ([0, 1, 0, 1], [0, 2, 4])
    model = BoostedModel(
        TreeEnsemble(trees, *layout, scales=[1.0, 0.5, 0.25, 2.0] if kind == "dart" else None),
        features=FeatureInfo(N_FEATURES, types=TYPES),
        n_targets=2,
        base_score=np.float32([0.1, -2e-7]),
        objective_state={"reg_loss_param": {"scale_pos_weight": "1"}},
    )
    if kind == "linear":
        model.base_score[1] = model.base_score[0]  # the only one that XGBoost's gblinear reads
        weights = rng.standard_normal((N_FEATURES + 1, 2), np.float32)
        return replace(model, body=LinearModel(weights, 3), features=FeatureInfo(N_FEATURES))
    return model


def forest_of(model):
    return model.body.scorer(model.n_outputs, model.n_features)


def margins(model, x):
    base = model.base_score
    if model.objective.endswith(":logistic"):
        base = np.log(base / (1 - base))
    elif model.objective == "count:poisson":
        base = np.log(base)
    out = np.tile(base, (len(x), 1))
    if model.body.booster == "gblinear":
        return out + np.nan_to_num(x) @ model.body.weights[:-1] + model.body.weights[-1]
    forest_of(model).add_margins(x, out)
    return out


def test_files_of_every_release_give_their_margins_here_and_back_in_xgboost(shared, xgboost):
    folder = shared / "cases" / "xgboost-models"
    for name, entry in json.loads((folder / "index.json").read_text()).items():
        model, stored = (
            decode_model((folder / name).read_bytes()),
            np.load(folder / entry["inputs"]),
        )
        x, expected = stored["X"].astype(np.float32), stored["margin"]
        found = margins(model, x).reshape(expected.shape)
        np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=name)
        data = xgboost.DMatrix(x, feature_types=entry["feature_types"], enable_categorical=True)
        for format in FORMATS:
            booster = xgboost.Booster(model_file=bytearray(encode_model(model, format)))
            found = booster.predict(data, output_margin=True)
            np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_xgboost_reads_our_files_and_we_read_its_copy(xgboost, kind, format):
    model = random_model(kind)
    x = random_rows(np.random.default_rng(1), 200)
    x[np.abs(x) > 2**23] = 1
    if "vector" in kind and xgboost.__version__ < "3.4":
        for tree in model.trees:  # it has no categorical splits in such trees
            tree.nodes["set_size"] = 0
    if kind == "linear":
        x = np.clip(x, -3, 3)
    content, expected = encode_model(model, format), margins(model, x)
    np.testing.assert_array_equal(margins(decode_model(content), x), expected)
    assert encode_model(decode_model(content), format) == content

    booster = xgboost.Booster(model_file=bytearray(content))
    data = xgboost.DMatrix(x, feature_types=model.features.types or None, enable_categorical=True)
    assert booster.num_boosted_rounds() == model.n_rounds
    np.testing.assert_allclose(booster.predict(data), expected, atol=1e-5)
    singly = [booster.predict(data.slice([row]))[0] for row in range(20)]
    np.testing.assert_allclose(singly, expected[:20], atol=1e-5)
    np.testing.assert_array_equal(margins(decode_model(booster.save_raw(format)), x), expected)
    if kind in ("plain", "pruned", "dart"):
        forest = forest_of(model)
        np.testing.assert_array_equal(booster.predict(data, pred_leaf=True), forest.leaves(x))
        theirs = booster.predict(data, pred_contribs=True)
        np.testing.assert_allclose(forest.contributions(x)[..., :-1], theirs[..., :-1], atol=1e-5)


def contents_of(model):
    return [[(part.dtype, part.shape, part.tobytes()) for part in tree] for tree in model.trees]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_blocks_of_any_size_give_the_same_file_and_trees(kind, format, monkeypatch):
    model = random_model(kind)
    content = encode_model(model, format)
    expected = contents_of(decode_model(content))
    for size in 1, 24:
        monkeypatch.setattr(BLOCK_NODES, size)
        assert encode_model(model, format) == content
        assert contents_of(decode_model(content)) == expected


def test_an_error_counts_trees_from_the_first_block(monkeypatch):
    monkeypatch.setattr(BLOCK_NODES, 1)
    document = json.loads(encode_model(random_model(), "json"))
    last = document["learner"]["gradient_booster"]["model"]["trees"][3]
    for children, message in ([6] * 17, "node 0 of tree 3 splits"), ([0], "in tree 3 has 1 "):
        last["split_indices"] = children
        with pytest.raises(GradwoodError, match=message):
            decode_model(json.dumps(document).encode())


def test_sets_of_categories_are_read_in_any_order():
    content = encode_model(random_model(), "json")
    document = json.loads(content)
    for tree in document["learner"]["gradient_booster"]["model"]["trees"]:
        sets = zip(tree["categories_segments"], tree["categories_sizes"], strict=True)
        tree["categories_segments"] = [len(tree["categories"]) - sum(each) for each in sets]
        tree["categories"].reverse()
    assert encode_model(decode_model(json.dumps(document).encode()), "json") == content


def test_a_cycle_apart_from_the_root_is_refused_though_every_node_has_one_parent():
    document = json.loads(encode_model(random_model(), "json"))
    tree = document["learner"]["gradient_booster"]["model"]["trees"][2]
    tree["left_children"] = [1, -1, -1, 4, 3, 7, -1, -1, -1]
    tree["right_children"] = [2, -1, -1, 5, 6, 8, -1, -1, -1]
    with pytest.raises(GradwoodError, match="node 3 of tree 2 lies in a cycle"):
        decode_model(json.dumps(document).encode())


@pytest.mark.parametrize(
    "text",
    [
        '[0.1, -0.0, 1E-45, 7, "\\u00e9"]',
        "[-Infinity, 1e999]",
        f"[{10**30}]",
        '"\x08"',
        '"\\ud800"',
    ],
)
def test_long_json_is_decoded_as_short_json_is(text):
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        padded = text.ljust(json_text.MIN_MSGSPEC_BYTES).encode(encoding)
        assert repr(json_text.loads(padded)) == repr(json.loads(text, strict=False))


@pytest.mark.parametrize("format", FORMATS)
def test_a_bytearray_is_free_to_change_after_loading_or_failing(format):
    content = encode_model(random_model("vector"), format)
    buffer = bytearray(content[:-9])
    with pytest.raises(GradwoodError) as refusal:
        decode_model(buffer)
    buffer += content[-9:]  # a view that the traceback held would prevent this
    model = decode_model(buffer)
    buffer[:] = bytes(len(buffer))
    assert encode_model(model, format) == content and refusal.match("cut off")


@pytest.mark.parametrize("format", FORMATS)
def test_every_float32_keeps_its_bits(xgboost, format):
    bits = np.random.default_rng(0).integers(2**32, size=20_000, dtype=np.uint32)
    weights = np.r_[
        bits.view(np.float32), np.float32([0, -0.0, 1, 1e15, 1e16, 1e-45, 7.038531e-26])
    ]
    weights = np.r_[weights[~np.isnan(weights)], np.float32([np.inf, -np.inf])][:, None]
    model = replace(random_model("linear"), n_targets=1, base_score=[0])
    content = encode_model(
        replace(model, features=FeatureInfo(len(weights) - 1), body=LinearModel(weights)), format
    )
    assert decode_model(content).body.weights.tobytes() == weights.tobytes()
    theirs = xgboost.Booster(model_file=bytearray(content)).save_raw("ubj")
    assert decode_model(theirs).body.weights.tobytes() == weights.tobytes()


@pytest.mark.parametrize("format", FORMATS)
def test_text_survives(xgboost, format):
    names = ["größe", 'a"b', "C:\\users", "tab\there", "日本語/🌳", "line\nbreak\x08"]
    attributes = {"note é": '{"x": "\\u00e9"}'}
    model = replace(random_model(), features=FeatureInfo(6, names, TYPES), attributes=attributes)
    loaded = decode_model(encode_model(model, format))
    assert (loaded.features.names, loaded.attributes) == (names, attributes)
    booster = xgboost.Booster(model_file=bytearray(encode_model(model, format)))
    assert (booster.feature_names, booster.attributes()) == (names, attributes)
    assert decode_model(booster.save_raw(format)).features.names[:5] == names[:5]


@pytest.mark.parametrize("prefix", [b"\xef\xbb\xbf", b"\n"])
def test_xgboosts_unescaped_backslash_loads_after_a_byte_order_mark_or_space(prefix):
    attributes = {"path": "C:\\users"}
    content = encode_model(replace(random_model(), attributes=attributes), "json")
    assert decode_model(prefix + content.replace(b"\\\\u", b"\\u")).attributes == attributes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_another_tool_loads_alike(encoding):
    content = encode_model(replace(random_model(), attributes={"é": "🌳"}), "json")
    document = json.loads(content)
    document["learner"]["gradient_booster"]["model"]["trees"].reverse()
    document["learner"]["unknown"] = document.pop("version")
    assert (
        encode_model(decode_model(json.dumps(document, indent=2).encode(encoding)), "json")
        == content
    )


@pytest.mark.parametrize("format", FORMATS)
def test_category_names_are_kept_as_xgboost_keeps_them(xgboost, format):
    words = ["ü", "Z", "ant"] if xgboost.__version__ >= "3.4" else ["u", "Z", "ant"]
    columns = {
        "word": pd.Categorical(words * 9, words),
        "number": np.arange(27.0),
        "byte": pd.Categorical(np.uint8([200, 3, 5] * 9)),
        "long": pd.Categorical([-(2**40), 7, 7] * 9),
    }
    data = xgboost.DMatrix(pd.DataFrame(columns), np.arange(27) % 3, enable_categorical=True)
    theirs = xgboost.train({}, data, 2)
    model = decode_model(theirs.save_raw(format))
    assert model.features.categories[:2] == [words, None]
    assert [names.tolist() for names in model.features.categories[2:]] == [
        [3, 5, 200],
        [-(2**40), 7],
    ]
    again = xgboost.Booster(model_file=bytearray(encode_model(model, format)))
    cats = [json.loads(each.save_raw("json"))["learner"] for each in (again, theirs)]
    assert len({str(each["gradient_booster"]["model"]["cats"]) for each in cats}) == 1


def saved_by_3_2(names, measure):
    """A model of one column that predicts each name's code, with the names as 3.2 saves them."""
    frame = frame_of(names)
    exact = {"eta": 1, "lambda": 0, "base_score": 0, "max_cat_to_onehot": 9}
    document = json.loads(
        xgb.train(exact, xgb.DMatrix(frame, range(len(names))), 1).save_raw("json")
    )
    offsets = np.cumsum([0, *map(measure, names)]).tolist()
    values = np.frombuffer("".join(names).encode()[: offsets[-1]], np.int8).tolist()
    cats = document["learner"]["gradient_booster"]["model"]["cats"]
    cats["enc"] = [{"offsets": offsets, "values": values}]
    return xgb.Booster(model_file=json.dumps(document | {"version": [3, 2, 0]}).encode())


def frame_of(names):
    return pd.DataFrame({"town": pd.Categorical(names, names)})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("measure", [len, lambda name: len(name.encode())], ids=["pandas", "Arrow"])
@pytest.mark.parametrize(
    "names",
    [["Genève", "Lyon"], ["Bern", "café"], ["Омск", "Тула", "Уфа", "Орёл"], ["é", "a", "b"]],
)
def test_names_that_xgboost_3_2_cut_short_are_matched(names, measure):
    booster = saved_by_3_2(names, measure)
    for each in booster, xgb.Booster(model_file=booster.save_raw()):
        assert each.inplace_predict(frame_of(names)).tolist() == list(range(len(names)))
        assert each.inplace_predict(frame_of(names[1::-1])).tolist() == [1, 0]


def test_a_name_that_was_lost_is_never_guessed():
    booster = saved_by_3_2(["Genève", "Lyon"], len)
    assert booster.get_categories().columns == (("Genève", "Lyo\ufffd"),)
    lost = saved_by_3_2(["Омск", "Тула", "Уфа", "Орёл"], len)
    for model, names in (booster, ["Lyon", "Lyot"]), (booster, ["Lyons"]), (lost, ["Уфа"]):
        with pytest.raises(GradwoodError, match="exactly the categories that it had in training"):
            model.inplace_predict(frame_of(names))


def test_darts_weights_are_found_in_each_releases_place():
    model = random_model("dart")
    document = json.loads(encode_model(model, "json"))
    dart = document["learner"]["gradient_booster"]
    weights, forest = {"weight_drop": dart["weight_drop"]}, dart["gbtree"]
    for layout in forest | weights, forest | {"model": forest["model"] | weights}:
        document["learner"]["gradient_booster"] = layout
        assert decode_model(json.dumps(document).encode()).body.scales == model.body.scales


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the pickle was opened",)


OLD_BINARY = struct.pack("<fI128xQ16sQ6s", 0.5, 4, 16, b"reg:squarederror", 6, b"gbtree")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps(Trap()), r"is a pickle.*save_model\('model.json'\)"),
        (b"ccopy_reg\n_reconstructor", "is a pickle"),
        (OLD_BINARY, r"old binary format.*save_model\('model.json'\)"),
        (b"binf" + OLD_BINARY, "old binary format"),
        (gzip.compress(b"{}"), "is compressed"),
        (b"booster[0]:\n0:leaf=1", "is a dump"),
        (b"", "is empty"),
        (b"age,income\n1,2", "not valid JSON"),
        (b"[1]", "not an object"),
        (b'{"a":' * 200_000, "nested"),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "",
)
def test_other_files_are_named_for_what_they_are(content, message):
    with pytest.raises(GradwoodError, match=f"^Cannot load my.model: .*{message}"):
        decode_model(content, "my.model")


BODY = "gradient_booster/model"
TREE = f"{BODY}/trees/0"


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (f"{TREE}/left_children/0", 23, "node 0 of tree 0 has a child that is out of range"),
        (f"{TREE}/right_children/0", -1, "out of range"),
        (f"{TREE}/left_children/0", 2**32 + 1, "out of range"),
        (f"{TREE}/left_children/0", 0, "cycle"),
        (f"{TREE}/left_children/0", 2, "child of two nodes"),
        (f"{TREE}/left_children/0", 1.5, "not a list of integers"),
        (f"{TREE}/split_indices/0", 6, "feature that is not among the 6"),
        (f"{TREE}/split_indices/0", -1, "feature that is not among the 6"),
        (f"{TREE}/sum_hessian", [1.0], "'sum_hessian' in tree 0 has 1 entries where 23"),
        (f"{TREE}/split_conditions/0", "x" * 10**5, "not a list of numbers"),
        (f"{TREE}/tree_param/num_nodes", "2000000000", "23 entries where 2000000000"),
        (f"{TREE}/tree_param/size_leaf_vector", "2000000000", "for 2 outputs"),
        (f"{TREE}/categories/0", 2**24, "category outside"),
        (f"{TREE}/categories_sizes/0", 2**62, "empty or out of range"),
        (f"{TREE}/categories_nodes/0", 99, "out of range"),
        (f"{TREE}/categories_nodes", [], "disagrees with categories_nodes"),
        (f"{TREE}/id", 1, "repeats"),
        (f"{BODY}/tree_info/1", 2, "gives tree 1 an output"),
        (f"{BODY}/iteration_indptr/1", 9, "does not rise"),
        (f"{BODY}/gbtree_model_param/num_trees", "2000000000", "the 4 trees"),
        (f"{BODY}/weight_drop", [1.0], "1 entries where 4"),
        ("learner_model_param/num_class", "2000000000", "not a count from 0 to"),
        ("learner_model_param/num_feature", "2000000000", "not a count from 0 to"),
        ("learner_model_param/base_score", "[1,2,3]", "3 entries for 2 outputs"),
        ("feature_names", ["a"], "1 entries for 6 features"),
        ("objective", None, "'objective' in learner is missing"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_damage_is_named_and_takes_no_memory(path, value, message):
    document = json.loads(encode_model(random_model(), "json"))
    *parents, last = (int(key) if key.isdecimal() else key for key in path.split("/"))
    reduce(getitem, parents, document["learner"])[last] = value
    for content in json.dumps(document).encode(), ubjson.dumps(document):
        tracemalloc.start()
        try:
            with pytest.raises(GradwoodError, match=message):
                decode_model(content)
            assert tracemalloc.get_traced_memory()[1] < 2**21
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "message"), [("num_target", "too few for"), ("num_feature", "disagrees with")]
)
def test_a_size_that_the_trees_contradict_is_refused(name, message):
    document = json.loads(
        encode_model(replace(random_model(), features=FeatureInfo(N_FEATURES)), "json")
    )
    sizes = {name: "1000000", "base_score": "0.5"}
    document["learner"]["learner_model_param"] |= sizes
    with pytest.raises(GradwoodError, match=f"{message} .* 1000000"):
        decode_model(json.dumps(document).encode())


def small_model(kind):
    """A model in which a random change is likely to hit something that matters."""
    model = random_model(kind, n_leaves=4)
    trees = [tree._replace(nodes=tree.nodes.copy()) for tree in model.trees]
    for tree in trees:
        tree.nodes["set_size"] = np.minimum(tree.nodes["set_size"], 2)
    features = replace(model.features, categories=[None] * 4 + [["a", "é"], np.int16([3, 1])])
    return replace(
        model, body=replace(model.body, trees=trees) if trees else model.body, features=features
    )


def is_refused_or_works(content):
    """Run every kernel on what loads. Bounds checks are on, so a stray index raises."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            model = decode_model(content)
        except GradwoodError:
            return True
        decode_model(encode_model(model, "ubj"))
        dump_model(model, with_stats=True, format="json")
        if model.trees and model.n_features * model.n_outputs < 1000:
            forest, x = forest_of(model), random_rows(np.random.default_rng(0), 3)
            walked, swept = np.zeros((2, 3 * model.n_outputs), np.float32)
            forest.add_margins(x, walked)
            plan = plan_simd(forest._flat, model.n_outputs)
            simd.add_margins_simd(x, plan, 0, forest.n_trees, swept, model.n_outputs, 1, 1)
            np.testing.assert_array_equal(swept, walked)
            try:
                forest.interactions(x), forest.contributions(x, approximate=True)
            except GradwoodError as error:
                assert "cover" in str(error)
    return False


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["dart", "vector", "linear"])
def test_fuzzed_bytes(kind, format):
    rng, content = np.random.default_rng(0), encode_model(small_model(kind), format)
    assert all(is_refused_or_works(content[:size]) for size in range(0, len(content), 37))
    outcomes = set()
    for _ in range(120):
        damaged = bytearray(content)
        for at in rng.integers(len(content), size=rng.integers(1, 3)):
            damaged[at] = rng.choice([rng.integers(256), *b"\0\1\x7f\xff019-"])
        outcomes.add(is_refused_or_works(damaged))
    assert outcomes == {True, False}


def places_in(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places_in(value[key], (*path, key))


ODD_VALUES = [None, True, -2, -1, 0, 1, 2, 3, 6, 2**31, 2**63 - 1, -(2**63), 10**400, 0.5, 1e300]
ODD_VALUES += [np.nan, "", "0", "1", "3", "-1", "²", "9" * 30, "\ud800", [], [[]], [0], {}, {"": 1}]


@pytest.mark.parametrize("kind", ["dart", "vector", "linear"])
def test_fuzzed_documents(kind):
    rng, original = np.random.default_rng(0), json.loads(encode_model(small_model(kind), "json"))
    places, outcomes = list(places_in(original)), set()
    for _ in range(250):
        document = copy.deepcopy(original)
        *parents, last = places[rng.integers(len(places))]
        holder = reduce(getitem, parents, document)
        if rng.random() < 0.1:
            del holder[last]
        else:
            holder[last] = ODD_VALUES[rng.integers(len(ODD_VALUES))]
        outcomes.add(is_refused_or_works(json.dumps(document).encode()))
    assert outcomes == {True, False}
