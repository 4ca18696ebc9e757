"""Trees stored by column, against the same trees as one object each."""

import json
import os

import numpy as np
import pytest
from trees.random_trees import N_FEATURES, random_tree

from gradwood.boost.formats.io import write_model
from gradwood.boost.formats.table import decode_model, encode_model
from gradwood.boost.formats.xgboost import json_text, ubjson
from gradwood.boost.formats.xgboost.records import Records
from gradwood.boost.formats.xgboost.trees import write_trees
from gradwood.boost.model.model import BoostedModel, FeatureInfo
from gradwood.boost.model.tree_ensemble import TreeEnsemble
from gradwood.runtime.errors import GradwoodError


def model_of(n_trees, widths=(1,)):
    rng = np.random.default_rng(0)
    trees = [random_tree(rng, 1 + i % 6, widths[i % len(widths)]) for i in range(n_trees)]
    for tree in trees:
        tree.nodes["set_size"] = np.minimum(tree.nodes["set_size"], 2)
    body = TreeEnsemble(trees, [0] * n_trees, list(range(n_trees + 1)))
    return BoostedModel(body, features=FeatureInfo(N_FEATURES), n_targets=2)


def outcome(content):
    try:
        trees = decode_model(content).trees
    except GradwoodError as error:
        return str(error)
    return [[(part.dtype, part.shape, part.tobytes()) for part in tree] for tree in trees]


def outcome_one_by_one(content):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ubjson, "MIN_RECORDS", 2**63)
        patch.setattr(Records, "of", lambda objects: objects)
        return outcome(content)


@pytest.mark.parametrize("codec", [ubjson, json_text])
@pytest.mark.parametrize("widths", [(1,), (2,), (1, 1, 2)])
def test_columns_are_written_as_their_objects_are(codec, widths):
    trees = model_of(140, widths).trees
    objects = [each for block in write_trees(trees, N_FEATURES) for each in block]
    for each in objects:
        arrays = {key: value for key, value in each.items() if isinstance(value, np.ndarray)}
        each |= {key: value.astype(value.dtype.newbyteorder("=")) for key, value in arrays.items()}
    assert codec.dumps(write_trees(trees, N_FEATURES)) == codec.dumps(objects)


@pytest.mark.parametrize("format", ["ubj", "json"])
@pytest.mark.parametrize("widths", [(1,), (2,), (1, 1, 2)])
def test_columns_are_read_as_their_objects_are(format, widths):
    content = encode_model(model_of(140, widths), format)  # ids of two widths
    assert outcome(content) == outcome(bytearray(content)) == outcome_one_by_one(content)
    assert encode_model(decode_model(content), format) == content
    if format == "ubj":
        trees = ubjson.loads(content)["learner"]["gradient_booster"]["model"]["trees"]
        assert isinstance(trees, Records) == (len(widths) == 1)


def test_data_that_looks_like_the_start_of_a_tree_is_not_taken_for_one():
    model = model_of(40)
    decoy = np.frombuffer(ubjson._TREE_START.ljust(44, b"\0"), ">f4").astype(np.float32)
    model.trees[5].nodes["cover"] = decoy
    content = encode_model(model)
    assert content.count(ubjson._TREE_START) == 41
    assert encode_model(decode_model(content)) == content


def test_damaged_bytes_have_the_same_outcome(monkeypatch):
    monkeypatch.setattr(ubjson, "MIN_RECORDS", 2)
    rng, content, kinds = np.random.default_rng(0), encode_model(model_of(4)), set()
    for _ in range(600):
        damaged = bytearray(content[: rng.choice([len(content), rng.integers(1, len(content))])])
        damaged[rng.integers(len(damaged))] = rng.choice([rng.integers(256), *b"\0\1\xff0ildS{}"])
        found = outcome(damaged)
        assert found == outcome_one_by_one(damaged)
        kinds.add(type(found))
    assert kinds == {str, list}


@pytest.mark.parametrize("value", [None, True, 2, 2.0, "5", "05", "0", "", [], [0] * 5, [0.5], {}])
def test_an_odd_entry_has_the_same_outcome(value):
    document = json.loads(encode_model(model_of(3), "json"))
    tree = document["learner"]["gradient_booster"]["model"]["trees"][2]
    for holder in tree, tree["tree_param"]:
        for key, original in list(holder.items()):
            holder[key] = value
            content = json.dumps(document).encode()
            assert outcome(content) == outcome_one_by_one(content)
            holder[key] = original


def test_an_array_inside_a_list_is_damage_but_an_empty_one_may_have_any_type():
    model = model_of(1)
    document = json.loads(encode_model(model, "json"))
    body = document["learner"]["gradient_booster"]["model"]
    body["trees"][0]["categories_nodes"] = np.zeros(0, np.float32)
    assert outcome(ubjson.dumps(document)) == outcome(encode_model(model))
    body["tree_info"] = [np.arange(2, dtype=np.int32)]
    assert "'tree_info'" in outcome(ubjson.dumps(document))


@pytest.mark.parametrize("format", ["json", "ubj"])
def test_a_refused_save_writes_nothing_to_a_pipe(format):
    model = model_of(1)
    model.attributes["note"] = "\udc80"
    reader, writer = os.pipe()
    with open(reader, "rb") as received:
        with open(writer, "wb"), pytest.raises(GradwoodError):
            write_model(model, f"/dev/fd/{writer}", format)
        assert received.read() == b""
