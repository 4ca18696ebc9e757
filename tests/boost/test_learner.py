import copy
import gc
import io
import json
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import gradwood as gw

Kind = gw.PredictionType

SAMPLING = {"subsample": 0.6, "colsample_bynode": 0.6, "seed": 3}
CLASSES = {"objective": "multi:softprob", "num_class": 3}
MODELS = {
    "binary": {"objective": "binary:logistic", "scale_pos_weight": 1.7, **SAMPLING},
    "forest": {"num_parallel_tree": 2, **CLASSES, **SAMPLING},
    "vector": {"multi_strategy": "multi_output_tree", **CLASSES, **SAMPLING},
    "dart": {"booster": "dart", "rate_drop": 0.3, "sample_type": "weighted", **SAMPLING},
    "linear": {"booster": "gblinear", "feature_selector": "shuffle", **CLASSES},
    "ranking": {"objective": "rank:ndcg", "lambdarank_pair_method": "mean"},
    "unbiased": {"objective": "rank:ndcg", "lambdarank_unbiased": True},
}
each_model = pytest.mark.parametrize("params", MODELS.values(), ids=MODELS)


def make(rows=300, columns=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns)).astype(np.float32)
    y = x[:, 0] + x[:, 1] * x[:, 2] + rng.normal(size=rows) > 0
    x[rng.random(x.shape) < 0.1] = np.nan
    return x, y.astype(np.float32)


X, Y = make()


def fit(learner, data, rounds=4):
    learner = learner if isinstance(learner, gw.Learner) else gw.Learner(learner)
    for i in range(rounds):
        learner.update_one_iter(i, data)
    return learner


def reloaded(learner, params=None, format="ubj"):
    other = gw.Learner(params)
    other.load_model(learner.save_raw(format))
    return other


@each_model
def test_saved_bytes_do_not_depend_on_threads(params):
    x, y = make(10_000, 12)
    saved = {
        fit({**params, "nthread": n}, gw.DMatrix(x, y, group=[20] * 500), 3).save_raw()
        for n in (1, 2, 7)
    }
    assert len(saved) == 1


@each_model
def test_a_resumed_run_equals_an_unbroken_one(params):
    data = gw.DMatrix(X, Y, group=[30] * 10)
    expected, half = fit(params, data, 12).save_raw(), fit(params, data, 6)
    resumed = [
        pickle.loads(pickle.dumps(half)),
        copy.copy(half),
        reloaded(half, params, "ubj"),
        reloaded(half, params, "json"),
        half,
    ]
    for learner in resumed:
        assert fit(learner, gw.DMatrix(X, Y, group=[30] * 10), 6).save_raw() == expected


@each_model
def test_cached_margins_have_the_bits_of_a_fresh_prediction(params):
    other = make(seed=1)[0]
    data, often, seldom = gw.DMatrix(X, Y), gw.DMatrix(other), gw.DMatrix(other)
    learner = gw.Learner(params, [data, often, seldom])
    for i in range(7):
        learner.update_one_iter(i, data)
        assert_array_equal(learner.predict(data), learner.inplace_predict(X))
        assert_array_equal(learner.predict(often), learner.inplace_predict(other))
        learner.predict(data, Kind.MARGIN)[...] = 9  # a copy, not the cache
        if i in (0, 6):
            assert_array_equal(learner.predict(seldom), learner.inplace_predict(other))


CHANGES = {
    "label": lambda learner, data: data.set_label(1 - Y),
    "weight": lambda learner, data: data.set_weight(np.arange(300) % 7),
    "margin": lambda learner, data: data.set_base_margin(np.linspace(-1, 1, 300)),
    "no margin": lambda learner, data: data.set_base_margin([]),
    "feature weights": lambda learner, data: data.set_info(feature_weights=[0, 1, 5, 1]),
    "names": lambda learner, data: data.set_info(feature_names=list("abcd")),
    "eta": lambda learner, data: learner.set_param("eta", 0.9),
    "bins": lambda learner, data: learner.set_param("max_bin", 4),
    "threads": lambda learner, data: learner.set_param("nthread", 3),
    "objective": lambda learner, data: learner.set_param("objective", "binary:logistic"),
    "base score": lambda learner, data: learner.set_param("base_score", 0.9),
    "dropout": lambda learner, data: learner.set_param("rate_drop", 0.5),
    "loaded": lambda learner, data: learner.load_model(fit({}, gw.DMatrix(X, -Y), 4).save_raw()),
    "reset": lambda learner, data: learner.reset(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("booster", ["gbtree", "gblinear"])
@pytest.mark.filterwarnings("ignore:Parameter .* is not used")
def test_no_cache_outlives_a_change(booster, change):
    data = gw.DMatrix(X, Y, base_margin=Y if change == "no margin" else None)
    learner = fit({"booster": booster, "max_bin": 16, "colsample_bynode": 0.5}, data)
    learner.evaluate([data], ["train"])
    CHANGES[change](learner, data)
    fresh_learner, fresh_data = copy.copy(learner), data.slice(range(300))
    assert learner.evaluate([data], ["a"]) == fresh_learner.evaluate([fresh_data], ["a"])
    assert fit(learner, data).save_raw() == fit(fresh_learner, fresh_data).save_raw()
    assert_array_equal(learner.predict(data), fresh_learner.predict(fresh_data))


def test_two_training_matrices_can_take_turns():
    tables = [make(seed=seed) for seed in (0, 1)]
    kept, matrices, fresh = gw.Learner(), [gw.DMatrix(*table) for table in tables], gw.Learner()
    for i in range(6):
        kept.update_one_iter(i, matrices[i % 2])
        fresh.update_one_iter(i, gw.DMatrix(*tables[i % 2]))
    assert kept.save_raw() == fresh.save_raw()


@pytest.mark.parametrize("booster", ["gbtree", "gblinear"])
def test_a_learner_does_not_keep_a_matrix_alive(booster):
    x = X.copy()
    data = gw.DMatrix(x, Y)
    learner = fit(gw.Learner({"booster": booster}, [data]), data)
    cells = weakref.ref(x)
    gc.disable()
    try:
        del x, data
        assert cells() is None
    finally:
        gc.enable()
    assert learner.boosted_rounds == 4


def test_many_threads_predict_at_once():
    data = gw.DMatrix(X, Y)
    learner = fit(MODELS["forest"], data)
    jobs = [
        lambda: learner.predict(data),
        lambda: learner.predict(gw.DMatrix(X), Kind.CONTRIBUTION),
        lambda: learner.inplace_predict(X[:1]),
        lambda: learner.inplace_predict(X, layer_end=2),
        lambda: learner.evaluate([data], ["train"])[0][2],
    ]
    expected = [job() for job in jobs]
    learner = copy.copy(learner)  # so that the threads race to build its predictor
    with ThreadPoolExecutor(8) as pool:
        for index, found in enumerate(pool.map(lambda job: job(), jobs * 20)):
            assert_array_equal(found, expected[index % len(jobs)])


@pytest.mark.parametrize("extra", [{}, {"booster": "dart", "rate_drop": 0.5}], ids=str)
def test_handing_in_the_objectives_own_gradients_gives_the_same_model(extra):
    labels = np.column_stack([Y, 1 - 2 * Y])
    params, data = {"base_score": 0.25, **extra}, gw.DMatrix(X, labels)
    by_arrays, by_function = gw.Learner(params), gw.Learner(params)
    for i in range(5):
        margin = by_arrays.predict(data, Kind.MARGIN, training=True)
        by_arrays.boost_one_iter(i, data, margin - labels, np.ones(labels.size))
        by_function.update_one_iter(i, data, lambda m, d: (m - d.get_label(), np.ones_like(m)))
    assert by_arrays.save_raw() == by_function.save_raw() == fit(params, data, 5).save_raw()


@pytest.mark.parametrize("booster", ["gbtree", "gblinear"])
def test_bad_gradients_are_refused_and_leave_no_trace(booster):
    data = gw.DMatrix(X, Y)
    params = {"booster": booster, **CLASSES}
    learner, gradients = fit(params, data, 2), np.ones((300, 3))
    with pytest.raises(gw.GradwoodError, match=r"needs \(300, 3\)"):
        learner.boost_one_iter(2, data, gradients.T, gradients.T)
    gradients[17, 2] = np.nan  # after two of the round's trees are grown
    with pytest.raises(gw.debug.NonFiniteError) as caught:
        learner.boost_one_iter(2, data, gradients, np.ones((300, 3)))
    assert (caught.value.blame.round, caught.value.blame.rows) == (2, (17,))
    assert fit(learner, data, 2).save_raw() == fit(params, data, 4).save_raw()


def test_an_update_that_fails_keeps_the_trees():
    learner = fit({"objective": "binary:logistic"}, gw.DMatrix(X, Y))
    saved = learner.save_raw()
    learner.set_params({"process_type": "update", "updater": "refresh"})
    with pytest.raises(gw.GradwoodError, match="from 0 to 1"):
        learner.update_one_iter(0, gw.DMatrix(X, Y + 2))
    assert learner.save_raw() == saved


def test_each_stage_of_a_round_reaches_the_debugger():
    data = gw.DMatrix(X, Y)
    with gw.debug.trace(gw.debug.Always()) as trace:
        learner = fit({"max_depth": 1}, data, 2)
    stages = ["gradients", "hessians", "leaf_values", "margins"]
    assert [entry.operation for entry in trace.log] == stages * 2
    assert trace.log[2].shape == (2,)
    assert trace.log[-1].max == learner.predict(data).max()
    assert learner.save_raw() == fit({"max_depth": 1}, data, 2).save_raw()


def test_properties():
    learner = fit({"objective": "binary:logistic"}, gw.DMatrix(X, np.column_stack([Y, 1 - Y])))
    assert (learner.boosted_rounds, learner.groups, learner.num_features) == (4, 2, 4)
    assert learner.task == "binary"
    assert_allclose(learner.base_score, [Y.mean(), 1 - Y.mean()], rtol=1e-6)
    assert gw.Learner({"num_class": 3}).task == "multiclass"
    assert [kind.value for kind in Kind] == list(range(7))


def test_the_evaluation_line():
    data = gw.DMatrix(X, Y)
    learner = fit({"eval_metric": ["rmse", "mae"]}, data)
    head, *entries = learner.eval_one_iter(3, [data, data], ["a", "b"]).split("\t")
    scores = dict(entry.split(":") for entry in entries)
    assert (head, list(scores)) == ("[3]", ["a-rmse", "a-mae", "b-rmse", "b-mae"])
    assert float(scores["b-mae"]) == pytest.approx(np.abs(learner.predict(data) - Y).mean())


@pytest.mark.parametrize("name", ["forest", "dart", "vector"])
def test_slices_and_ranges_select_the_same_rounds(name):
    learner = fit({"base_score": 0, **MODELS[name]}, gw.DMatrix(X, Y), 6)
    learner.set_attr("best_iteration", 4)
    parts = [learner.inplace_predict(X, Kind.MARGIN, np.nan, r, r + 1) for r in (1, 3, 5)]
    part = learner.slice(1, 0, 2)
    assert (part.boosted_rounds, part.attr_names) == (3, [])
    assert_allclose(part.inplace_predict(X, Kind.MARGIN), sum(parts), atol=1e-6)
    fit(part, gw.DMatrix(X, Y), 1)
    assert learner.boosted_rounds == 6
    for begin, end in [(0, 7), (6, 0), (-1, 2), (3, 2)]:
        with pytest.raises(IndexError, match="Layer index out of range"):
            learner.slice(begin, end, 1)
    with pytest.raises(IndexError):
        learner.predict(gw.DMatrix(X), layer_end=7)


def test_importance_adds_up_what_the_dump_shows():
    learner = fit({"max_depth": 3}, gw.DMatrix(np.column_stack([X, np.ones(300)]), Y))
    pending = [json.loads(learner.dump_model(None, True, "json")[index]) for index in (0, 2)]
    gains = {}
    while pending:
        if "split" in (node := pending.pop()):
            gains.setdefault(int(node["split"][1:]), []).append(node["gain"])
            pending += node["children"]
    for kind, combine in [("weight", len), ("gain", np.mean), ("total_gain", sum)]:
        expected = {feature: combine(each) for feature, each in gains.items()}
        assert learner.calc_feature_score(kind, [0, 2]) == pytest.approx(expected)
    assert 4 not in learner.calc_feature_score("cover")
    with pytest.raises(gw.GradwoodError, match="Did you mean 'gain'"):
        learner.calc_feature_score("gains")


def test_paths_streams_and_bytes_carry_attributes_and_names(tmp_path):
    learner = fit({}, gw.DMatrix(X, Y))
    learner.feature_names, learner.feature_types = ["é", "b", "c", "d"], ["q"] * 4
    learner.set_attr("empty", "")
    learner.set_attr("gone", 1)
    learner.set_attr("never", None)
    assert (learner.del_attr("gone"), learner.del_attr("gone")) == (True, False)
    targets = [tmp_path / "a.json", str(tmp_path / "a.ubj"), io.BytesIO(), io.StringIO()]
    for target in targets:
        learner.save_model(target)
        if hasattr(target, "seek"):
            target.seek(0)
        other = gw.Learner()
        other.load_model(target)
        assert other.save_raw() == learner.save_raw()
        assert (other.get_attr("empty"), other.get_attr("gone")) == ("", None)
        assert (other.feature_names[0], other.feature_types) == ("é", ["q"] * 4)
    assert learner.save_model(format="json") == targets[0].read_bytes()
    assert learner.save_model() == targets[2].getvalue()
    assert_array_equal(other.predict(gw.DMatrix(X)), learner.inplace_predict(X))
    assert json.loads(targets[0].read_bytes())["learner"]["attributes"] == {"empty": ""}


def test_a_failed_load_keeps_the_model(tmp_path):
    learner = fit({}, gw.DMatrix(X, Y))
    saved = learner.save_raw("json")
    for source in (saved[:-9], saved.replace(b"squarederror", b"other"), tmp_path / "none.json"):
        with pytest.raises(gw.GradwoodError):
            learner.load_model(source)
    assert learner.save_raw("json") == saved


def test_an_untrained_learner_pickles():
    learner = gw.Learner({"max_depth": 2, **CLASSES})
    learner.set_attr("a", "b")
    data = gw.DMatrix(X, Y)
    assert fit(copy.deepcopy(learner), data).save_raw() == fit(learner, data).save_raw()


@pytest.fixture(scope="module")
def animals():
    names = np.array(["ant", "bee", "cat", "dog", "elk"])[np.arange(100) % 5]
    frame = pd.DataFrame({"size": np.arange(100.0) % 3, "animal": pd.Categorical(names)})
    return frame, np.arange(100) % 5 + frame["size"]


def test_categories_are_matched_by_value(animals):
    frame, y = animals
    learner = fit({}, gw.DMatrix(frame, y))
    shuffled = frame.assign(
        animal=pd.Categorical(frame["animal"], ["new", "elk", "cat", "ant", "dog", "bee"])
    )
    only_cat = pl.DataFrame({"size": [2.0], "animal": pl.Series(["cat"], dtype=pl.Categorical)})
    expected = learner.inplace_predict(frame)
    for each in (learner, reloaded(learner)):
        assert_array_equal(each.predict(gw.DMatrix(shuffled)), expected)
        assert each.inplace_predict(only_cat) == expected[2]
        scores = each.evaluate([gw.DMatrix(frame, y), gw.DMatrix(shuffled, y)], ["a", "b"])
        assert scores[0][2] == scores[1][2]
    resumed = fit(reloaded(learner), gw.DMatrix(shuffled, y))
    assert resumed.save_raw() == fit({}, gw.DMatrix(frame, y), 8).save_raw()


def test_a_frame_is_never_read_by_position(animals):
    frame, y = animals
    learner = fit({}, gw.DMatrix(frame, y))
    for wrong, message in [
        (frame[["animal", "size"]], "another order"),
        (frame[["size"]], "lacks 'animal'"),
        (frame.assign(age=1), "has no 'age'"),
        (frame.assign(animal=1.0), "'animal' was categorical"),
        (frame.assign(animal=pd.Categorical([1] * 100)), "index type"),
        (frame.assign(animal=pd.Categorical(["fox"] * 100)), "'fox' in column 'animal'"),
    ]:
        for use in (learner.predict, lambda data: learner.update_one_iter(4, data)):
            with pytest.raises(gw.GradwoodError, match=message):
                use(gw.DMatrix(wrong, y))
        with pytest.raises(gw.GradwoodError, match=message):
            learner.inplace_predict(wrong)


@pytest.mark.parametrize("booster", ["gbtree", "gblinear"])
def test_every_form_of_the_same_rows_predicts_the_same(booster):
    learner = fit({"booster": booster}, gw.DMatrix(X, Y))
    expected = learner.inplace_predict(X)
    zeros = np.nan_to_num(X)
    for x in (
        X.astype(float),
        np.asfortranarray(X),
        X.tolist(),
        sparse.csr_array(zeros),
        pd.DataFrame(X),
    ):
        assert_array_equal(learner.inplace_predict(x), expected)
    assert_array_equal(learner.inplace_predict(zeros, missing=0), expected)
    assert_array_equal(learner.inplace_predict(X[:1].astype(float)), expected[:1])
    assert learner.inplace_predict(X[:0]).shape == (0,)

    lacking = np.where(np.arange(4) < 3, X, np.nan)
    for narrow in (X[:, :3], sparse.csr_array(zeros[:, :3])):
        assert_array_equal(learner.predict(gw.DMatrix(narrow)), learner.inplace_predict(lacking))
        with pytest.raises(gw.GradwoodError, match="expected: 4, got 3"):
            learner.inplace_predict(narrow)


def test_constraints_take_feature_names():
    data = gw.DMatrix(X, Y, feature_names=list("abcd"))
    named = {"monotone_constraints": {"b": -1}, "interaction_constraints": [["a", "c"]]}
    numbered = {"monotone_constraints": (0, -1), "interaction_constraints": [[0, 2]]}
    assert fit(named, data).save_raw() == fit(numbered, data).save_raw() != fit({}, data).save_raw()


def test_the_linear_model_stops_moving_within_its_tolerance():
    data = gw.DMatrix(X, Y)
    learner = fit({"booster": "gblinear", "tolerance": 0.01}, data, 20)
    settled = learner.calc_feature_score("weight")
    assert fit(learner, data).calc_feature_score("weight") == settled
    with pytest.warns(UserWarning, match="latest weights"):
        assert_array_equal(learner.predict(data, layer_end=2), learner.predict(data))
    assert fit({"booster": "gblinear"}, data, 24).calc_feature_score("weight") != settled


@pytest.mark.parametrize(
    ("params", "fields", "message"),
    [
        ({"objective": "reg:squarederorr"}, {}, "Did you mean 'reg:squarederror'"),
        ({"objective": "multi:softprob"}, {}, "num_class"),
        ({"num_class": 3, "objective": "binary:logistic"}, {}, "multi:softprob"),
        (CLASSES, {"label": np.ones((300, 2))}, "several targets"),
        ({"base_score": [1, 2]}, {}, "base_score has 2 values"),
        ({"monotone_constraints": (1,) * 5}, {}, "5 entries"),
        ({"monotone_constraints": {"age": 1}}, {}, "'age'"),
        ({"interaction_constraints": [[0, 4]]}, {}, "feature 4"),
        ({"updater": "refresh"}, {}, "process_type"),
        ({"process_type": "update"}, {}, "refresh and prune"),
        ({"process_type": "update", "updater": "prune"}, {}, "No more trees"),
        ({"booster": "gblinear"}, {"feature_types": list("qqqc")}, "categorical features"),
        ({}, {"label": None}, "no labels"),
        ({}, {"weight": np.zeros(300)}, "non-zero"),
        ({}, {"weight": [1, 2]}, "2 weights for 300 rows"),
        ({}, {"base_margin": np.ones((300, 2))}, "base_margin"),
        ({}, {"base_margin": np.ones((1, 300))}, "base_margin"),
        ({}, {"feature_weights": [1]}, "feature_weights"),
        ({}, {"data": X[:0], "label": []}, "0 rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_trained_is_named(params, fields, message):
    with pytest.raises(gw.GradwoodError, match=message):
        fit(params, gw.DMatrix(**{"data": X, "label": Y, **fields}), 1)


@pytest.mark.parametrize("params", [{"booster": "gblinear"}, CLASSES], ids=str)
def test_parameters_that_contradict_a_trained_model_are_refused(params):
    learner = fit({}, gw.DMatrix(X, Y))
    learner.set_params(params)
    with pytest.raises(gw.GradwoodError, match="Leave"):
        learner.configure()


@each_model
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_trains_on_alike_and_apart(params, duplicate):
    data = gw.DMatrix(X, Y)
    learner = fit(params, data)
    saved, other = learner.save_raw(), fit(duplicate(learner), data)
    assert learner.save_raw() == saved
    assert other.save_raw() == fit(learner, data).save_raw()


@pytest.mark.parametrize("booster", ["gbtree", "gblinear"])
def test_absent_last_columns_are_missing(booster):
    learner, blanked = fit({"booster": booster}, gw.DMatrix(X, Y)), X.copy()
    blanked[:, 2:] = np.nan
    narrow = gw.DMatrix(X[:, :2], Y)
    for kind in list(Kind)[: None if booster == "gbtree" else -1]:
        assert_array_equal(learner.predict(narrow, kind), learner.inplace_predict(blanked, kind))
    scores = learner.evaluate([narrow, gw.DMatrix(blanked, Y)], ["a", "b"])
    assert scores[0][2] == scores[1][2]


def test_importance_leaves_out_what_was_pruned():
    learner = fit({"updater": "grow_colmaker"}, data := gw.DMatrix(X, Y))
    learner.set_params({"process_type": "update", "updater": "prune", "max_depth": 1})
    for each in (fit(learner, data), reloaded(learner)):
        assert sum(each.calc_feature_score("weight").values()) == 4


@pytest.mark.parametrize(
    ("params", "unused"),
    [
        ({"booster": "gblinear", "monotone_constraints": (1,), "alpha": 1}, "monotone_constraints"),
        ({"feature_selector": "greedy", "eval_metric": "mphe", "huber_slope": 2}, "feature_sel"),
        ({**CLASSES, "scale_pos_weight": 5}, "scale_pos_weight"),
        ({"quantile_alpha": 0.9}, "quantile_alpha"),
    ],
)
def test_a_parameter_that_nothing_reads_warns_once(params, unused):
    with pytest.warns(UserWarning, match=f"'{unused}.* is not used") as caught:
        fit(params, gw.DMatrix(X, Y))
    assert len(caught) == 1


@each_model
@pytest.mark.filterwarnings("error")
def test_parameters_that_are_read_do_not_warn(params):
    learner, other = fit(params, data := gw.DMatrix(X, Y)), gw.Learner()
    other.load_config(learner.save_config())
    assert fit(other, data).save_raw() == learner.save_raw()


def test_codes_never_pass_for_values(animals):
    frame, y = animals
    learner, only_cat = fit({}, gw.DMatrix(frame, y)), frame[2:3].astype({"animal": str})
    untyped = gw.DMatrix(only_cat.astype({"animal": "category"}))
    untyped.feature_types = None
    assert learner.predict(untyped) == learner.inplace_predict(frame)[2]
    sizes = frame[["size"]].astype(int) + 10
    with pytest.raises(gw.GradwoodError, match="'size' was numeric"):
        fit({}, gw.DMatrix(sizes, y)).inplace_predict(sizes.astype("category"))


def test_a_direction_for_categories_warns(animals):
    with pytest.warns(UserWarning, match="not used for feature 1"):
        fit({"monotone_constraints": {"animal": 1}}, gw.DMatrix(*animals))


def test_a_second_load_leaves_nothing_of_the_first():
    data = gw.DMatrix(X, Y * 9)
    counts, plain = fit({"objective": "count:poisson", "num_parallel_tree": 2}, data), fit({}, data)
    learner = reloaded(counts)
    learner.load_model(plain.save_raw())
    assert fit(learner, data).save_raw() == fit(plain, data).save_raw()
