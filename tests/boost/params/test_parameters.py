import json

import numpy as np
import pytest
from boost.params.parameter_tables import PAGE, markdown_tables

import gradwood as gw
from gradwood.boost.param_types import as_text
from gradwood.boost.params.table import PARAMETERS, parse_parameters


def test_the_docs_hold_the_current_table():
    assert PAGE.read_text("utf-8").endswith(markdown_tables()), (
        "Run: python tests/boost/params/parameter_tables.py"
    )


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("max_depth", "3", 3),
        ("max_depth", 3.0, 3),
        ("max_depth", np.int64(3), 3),
        ("eta", "1e-2", 0.01),
        ("eta", np.float32(0.5), 0.5),
        ("one_drop", "True", True),
        ("one_drop", np.False_, False),
        ("base_score", "[5E-1]", (0.5,)),
        ("quantile_alpha", np.array([0.25, 0.5]), (0.25, 0.5)),
        ("quantile_alpha", "0.25,0.5", (0.25, 0.5)),
        ("eval_metric", "auc, error@0.7", ("auc", "error@0.7")),
        ("monotone_constraints", "(1,)", (1,)),
        ("monotone_constraints", "(1)", (1,)),
        ("monotone_constraints", np.array([1, 0, -1]), (1, 0, -1)),
        ("monotone_constraints", {"âge (years)": -1}, {"âge (years)": -1}),
        ("interaction_constraints", "[[0, 1], [2]]", ((0, 1), (2,))),
        ("interaction_constraints", [["a'b", "c"]], (("a'b", "c"),)),
    ],
)
def test_values_are_read_from_python_and_from_their_own_text(name, given, expected):
    assert parse_parameters({name: given}) == {name: expected}
    assert parse_parameters({name: as_text(expected)}) == {name: expected}


def test_every_default_is_allowed():
    for name, parameter in PARAMETERS.items():
        if parameter.default is not None:
            parsed = parse_parameters({name: as_text(parameter.default)})
            assert parsed == {parameter.name: parameter.default}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("eta", -1),
        ("eta", "nan"),
        ("eta", [0.1]),
        ("subsample", 0),
        ("max_depth", 2.5),
        ("max_depth", "deep"),
        ("max_depth", 2**40),
        ("max_depth", float("inf")),
        ("max_bin", 1),
        ("booster", "trees"),
        ("one_drop", "maybe"),
        ("objective", len),
        ("eval_metric", len),
        ("monotone_constraints", (2,)),
        ("monotone_constraints", "(" * 5000),
        ("interaction_constraints", [0, 1]),
        ("default_direction", "left"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_value_gets_one_line_that_names_the_parameter(name, value):
    with pytest.raises(gw.GradwoodError, match=f"parameter '{name}': it must be") as caught:
        parse_parameters({name: value})
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 200


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(gw.GradwoodError, match="Did you mean 'max_depth'"):
        parse_parameters({"max_dpeth": 3})
    with pytest.warns(UserWarning, match="Did you mean 'max_depth'") as caught:
        gw.Learner({"max_dpeth": 3})
    assert caught[0].filename == __file__


@pytest.mark.parametrize("device", ["cuda:1", "sycl", "tpu"])
def test_an_unknown_device_is_refused(device):
    with pytest.raises(gw.GradwoodError, match=f"device='{device}' is not available"):
        gw.Learner({"device": device})


def test_aliases_and_later_calls():
    learner = gw.Learner({"learning_rate": 0.1, "eta": 0.2, "random_state": 7, "n_jobs": 3})
    assert learner.parameters["eta"] == 0.1
    assert learner.context == ("cpu", 3, 7)
    learner.set_param("eta", "0.4")
    learner.set_params([("eval_metric", "mae"), ("eval_metric", "rmse"), ("gamma", None)])
    learner.set_param("eval_metric", "mape")
    with pytest.raises(gw.GradwoodError):
        learner.set_params({"eta": 0.9, "max_depth": -1})
    assert learner.parameters["eta"] == 0.4
    assert learner.configuration_arguments == {
        "eta": "0.4",
        "random_state": 7,
        "n_jobs": 3,
        "eval_metric": ["mae", "rmse", "mape"],
    }


def test_the_linear_model_has_its_own_defaults():
    values = gw.Learner({"booster": "gblinear"}).parameters
    assert (values["eta"], values["lambda"]) == (0.5, 0)


@pytest.mark.parametrize(
    "params",
    [
        {"eta": 0.123456789, "monotone_constraints": {"a": 1}, "interaction_constraints": [[0]]},
        {"objective": "multi:softprob", "num_class": 3, "booster": "dart", "rate_drop": 0.5},
        {"booster": "gblinear", "feature_selector": "shuffle", "base_score": 2, "seed": 5},
        {"eval_metric": ["mphe", "mae"], "huber_slope": 3, "num_parallel_tree": 2},
        {"objective": "reg:quantileerror", "quantile_alpha": [0.25, 0.5]},
        {"process_type": "update", "updater": "refresh,prune", "refresh_leaf": False},
        {"num_target": 3, "boost_from_average": False, "disable_default_eval_metric": True},
    ],
    ids=str,
)
def test_the_configuration_round_trips(params):
    first, second = gw.Learner(params), gw.Learner({"eval_metric": "auc", "max_depth": 1})
    second.load_config(first.save_config())
    assert json.loads(second.save_config()) == json.loads(first.save_config())
    assert all(second.parameters[name] == first.parameters[name] for name in params)


@pytest.mark.parametrize("text", ["", "[]", '{"learner": {}}', "[" * 100_000], ids=len)
def test_other_text_is_not_a_configuration(text):
    with pytest.raises(gw.GradwoodError, match="not a configuration"):
        gw.Learner().load_config(text)


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"n_estimators": 5}, "number of rounds"),
        ({"gpu_id": 0}, "device='cuda'"),
        ({"tree_method": "gpu_hist"}, "device='cuda'"),
        ({"objective": "binary"}, "mean 'binary:logistic'"),
        ({"eval_metric": "accuracy"}, "'error' or 'merror'"),
    ],
)
def test_a_habit_from_elsewhere_is_told_what_to_use(given, advice):
    with pytest.raises(gw.GradwoodError, match=advice):
        gw.Learner(parse_parameters(given)).configure()
