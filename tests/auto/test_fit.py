import logging
import warnings

import numpy as np
import pytest
from click.testing import CliRunner

import gradwood as gw
from gradwood.cli import main
from gradwood.runtime.errors import DataWarning

pd = pytest.importorskip("pandas")
metrics = pytest.importorskip("sklearn.metrics")

QUICK = {"rounds": 25, "eta": 0.3}


def test_every_task_beats_a_constant_guess_without_a_false_alarm(models, task):
    facts = models[task].inspect()
    assert "the model beats a constant guess" in facts["verdict"][0]
    assert (facts["task"], facts["rows"], facts["warnings"]) == (task, 800, [])
    kinds = [facts["columns"][name] for name in ("id", "size", "town", "day")]
    assert kinds == ["ignored", "numeric", "categorical", "datetime"]


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_the_reported_score_is_that_of_the_held_out_rows(shop, task):
    training, held = shop[task][:600], shop[task][600:]
    training = training.assign(w=np.arange(600) % 3 + 0.5)
    held = held.assign(w=np.arange(200) % 4 + 0.5)
    model = gw.fit(training, "y", valid=held, weight="w", set={"eta": 0.3})
    facts = model.inspect()
    if task == "regression":
        guess = np.full(200, np.average(training.y, weights=training.w))
        loss, predicted = metrics.root_mean_squared_error, model.predict(held)
    else:
        guess = np.tile(training.groupby("y").w.sum() / training.w.sum(), (200, 1))
        loss, predicted = metrics.log_loss, model.predict_proba(held)
    assert facts["score"] == pytest.approx(loss(held.y, predicted, sample_weight=held.w), 1e-5)
    assert facts["constant_score"] == pytest.approx(loss(held.y, guess, sample_weight=held.w), 1e-5)
    assert model.evaluate(held)["scores"] == facts["scores"]
    assert facts["rounds"] < 200


def test_the_saved_bytes_do_not_depend_on_threads(shop, tmp_path):
    table = pd.concat([shop["multiclass"]] * 40).assign(extra=np.arange(32_000) % 977 / 7)
    changes = {"rounds": 3, "folds": 2}
    for threads in (1, 7):  # with 7, the folds run side by side and each has several
        gw.fit(table, "y", threads=threads, set=changes, out=tmp_path / f"{threads}.gw")
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_paths_and_frames_give_one_model(shop, models, tmp_path):
    polars, arrow = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    frame = shop["binary"]
    frame.to_parquet(tmp_path / "shop.parquet")
    frame.to_csv(tmp_path / "shop.csv", index=False)
    expected = models["binary"].predict_proba(frame)
    for table in (*tmp_path.iterdir(), polars.from_pandas(frame), arrow.table(frame)):
        np.testing.assert_array_equal(gw.fit(table, "y", set=QUICK).predict_proba(table), expected)


def test_whole_numbers_say_how_they_were_read(shop, caplog):
    with caplog.at_level(logging.INFO, "gradwood"):
        model = gw.fit(shop["multiclass"], "y", set={"rounds": 1})
    assert model.classes == [4, 30, 100]
    assert "--task regression" in caplog.text


def test_rows_without_a_label_are_dropped_aloud(shop):
    table = shop["binary"].assign(y=shop["binary"].y.mask(np.arange(800) < 7))
    with pytest.warns(DataWarning, match="Dropped 7 rows with no label"):
        assert gw.fit(table, "y", set=QUICK).inspect()["rows"] == 793


def test_time_holds_out_the_future():
    rng = np.random.default_rng(0)
    week = rng.integers(100, size=1000)
    table = {"week": week, "x": rng.random(1000), "y": week + rng.random(1000)}
    assert gw.fit(table, "y", set=QUICK).inspect()["score"] < 2
    assert gw.fit(table, "y", set=QUICK | {"trend": False}, time="week").inspect()["score"] > 6


def test_weights_tilt_the_fit():
    table = {"x": np.arange(400) // 2 % 2, "y": np.arange(400) % 2, "w": [1e6, 9e6] * 200}
    model = gw.fit(table, "y", weight="w", set=QUICK)
    np.testing.assert_allclose(model.predict_proba(table)[:, 1], 0.9, atol=0.03)


def test_a_file_sorted_by_relevance_does_not_flatter_the_constant_guess(shop):
    table = shop["ranking"].sort_values("y", ascending=False)
    assert gw.fit(table, "y", query="search", set=QUICK).inspect()["constant_score"] < 0.85


def test_the_metric_leads_and_stops(shop):
    facts = gw.fit(shop["binary"], "y", metric="auc", set={"eta": 0.3}).inspect()
    assert (facts["metric"], facts["constant_score"]) == ("auc", 0.5)
    assert facts["score"] > 0.85


def test_constraints_take_column_names(shop):
    table = shop["regression"]
    model = gw.fit(table, "y", set={**QUICK, "monotone_constraints": {"size": 1}})
    sweep = table.iloc[[0] * 50].assign(size=np.linspace(-2, 2, 50))
    steps = np.diff(model.predict(sweep))
    assert steps.min() >= 0 < steps.max()


@pytest.mark.parametrize("y", [["a", "b", "a"], ["a", "b", "a", "b"], [0.5, 1.5, 4.25]])
def test_a_tiny_table_trains_with_a_warning(y, tmp_path):
    with pytest.warns(DataWarning) as caught:
        gw.fit({"x": np.arange(len(y)) / 3, "y": y}, "y", report=tmp_path / "report.html")
    assert "The score rests on only" in str(caught[-1].message)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"task": "regresion"}, "Did you mean 'regression'"),
        ({"set": {"round": 3}}, "Did you mean 'rounds'"),
        ({"set": {"rounds": 0}}, "'rounds'.*whole number"),
        ({"set": {"objective": "multi:softmax"}}, "is not valid for task='regression'"),
        ({"set": {"quantile_alpha": 0.5}, "task": "regression"}, "for task='quantile'"),
        ({"set": {"monotone_constraints": {"sise": 1}}}, "Did you mean 'size'"),
        ({"metric": "auc"}, "metric='auc' is not valid for a regression model"),
        ({"metric": len}, "the name of a score"),
        ({"positive": "yes"}, "two classes"),
        (
            {"time": "day", "split_by": "everywhen"},
            "every group of 'everywhen' goes on to the latest",
        ),
        ({"task": "ranking"}, "needs query="),
        ({"task": "count"}, "must not be negative"),
        ({"query": "town", "task": "regression"}, "query= is for ranking"),
        ({"weight": "noise[0]"}, "0 or more, but see row"),
        ({"drop": "y"}, "is the target"),
        ({"time": "day", "valid": "other.csv"}, "one or the other"),
        ({"out": "no/such/folder/model.gw"}, "no folder"),
    ],
)
def test_a_bad_request_says_what_to_do(shop, keywords, message):
    with pytest.raises(gw.GradwoodError, match=message):
        days = shop["regression"].day.dt.to_period("Q").dt.start_time
        gw.fit(shop["regression"].assign(day=days, everywhen=np.arange(800) % 3), "y", **keywords)


@pytest.mark.parametrize("metric", ["tweedie-nloglik@abc", "tweedie-nloglik@1,5", "rmsle@abc"])
def test_a_bad_argument_of_a_metric_is_named(shop, metric):
    table = shop["regression"]
    with pytest.raises(gw.GradwoodError, match=f"metric '{metric}'"):
        gw.fit(table.assign(y=table.y.abs()), "y", metric=metric)


def test_a_misspelt_keyword_is_refused(shop, models):
    with pytest.raises(TypeError, match="delimiter"):
        gw.fit(shop["regression"], "y", delimeter=";")
    with pytest.raises(TypeError, match="Parameters go in set="):
        gw.fit(shop["regression"], "y", max_depth=3)
    with pytest.raises(TypeError, match="Did you mean 'split_by'"):
        gw.fit(shop["regression"], "y", splitby="town")
    with pytest.raises(TypeError, match=r"argument 'cutoff'\.$"):
        models["binary"].predict(shop["binary"], cutoff=0.3)


def test_habits_from_other_libraries_are_answered(shop):
    table = shop["binary"]
    with pytest.raises(gw.GradwoodError, match=r"For X and y, use gradwood\.GradwoodClassifier"):
        gw.fit(table.drop(columns="y"), table.y)
    with pytest.raises(gw.GradwoodError, match="Use 'error', which is 1 - accuracy"):
        gw.fit(table, "y", metric="accuracy")
    said = CliRunner().invoke(main, ["train", "shop.csv", "Churn"]).output
    assert "To predict that column, write --target Churn." in said


def test_libsvm_brings_its_own_queries(tmp_path):
    rng = np.random.default_rng(0)
    grades = rng.integers(3, size=400)
    lines = [f"{y} qid:{row // 8} 1:{y + rng.random():.3f} 4:1\n" for row, y in enumerate(grades)]
    (tmp_path / "rows.txt").write_text("".join(lines))
    with pytest.warns(DataWarning, match="'f1' predicts the target"):
        model = gw.fit(tmp_path / "rows.txt", set=QUICK, report=tmp_path / "report.html")
    assert model.task == "ranking"
    assert model.evaluate(tmp_path / "rows.txt")["score"] == pytest.approx(1)


def test_how_a_table_was_read_reaches_python_as_a_warning(shop, models, tmp_path):
    (tmp_path / "t.csv").write_text("Sales in 2024\n\n" + shop["binary"].to_csv(index=False))
    for call in (models["binary"].predict, models["binary"].evaluate):
        with pytest.warns(DataWarning, match="t.csv") as caught:
            call(tmp_path / "t.csv")
        assert caught[0].filename == __file__
    with pytest.warns(DataWarning, match="Left out 'id'"):
        gw.fit(shop["binary"], "y", set={"rounds": 1})
    with warnings.catch_warnings(action="error"):
        gw.fit(shop["binary"], "y", drop="id", set={"rounds": 1})


@pytest.mark.parametrize(
    ("task", "keywords"),
    [("multiclass", {}), ("regression", {"metric": "mae", "time": "day"})],
)
def test_the_reported_parameters_repeat_the_model(shop, task, keywords):
    table = pd.concat([shop[task], shop[task].assign(size=lambda it: it["size"] + 0.01)])
    first = gw.fit(table, "y", seed=3, set={"patience": 4, "rounds": 60}, **keywords)
    keywords.pop("metric", None)
    second = gw.fit(table, "y", set=first.inspect()["parameters"], **keywords)
    assert second.predict_table(table).equals(first.predict_table(table))
