"""Folds, derived features, the search for settings, the time limit and intervals."""

import itertools
import logging
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import gradwood as gw
from gradwood.auto.data.dataset import Rows
from gradwood.auto.model.scores.conformal import Residuals
from gradwood.auto.options.fit_options import FitOptions
from gradwood.auto.options.reading import open_table
from gradwood.auto.options.settings import TrainSettings
from gradwood.auto.prepare.folds import fold_count, make_folds
from gradwood.auto.prepare.load import load_training_data
from gradwood.auto.train import cv_booster, job
from gradwood.auto.train.features import target_encoding
from gradwood.auto.train.tuning import search
from gradwood.tables import Label

pytestmark = pytest.mark.filterwarnings("ignore::gradwood.DataWarning")

QUICK = {"rounds": 25, "eta": 0.3}


def codes(rng, n_levels, n_rows):
    return np.array([f"v{code}" for code in rng.integers(n_levels, size=n_rows)])


def slanted(n_rows=1500):
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=(3, n_rows))
    return {"a": a, "b": b, "c": c, "y": np.sign(a - b) + rng.normal(size=n_rows) / 10}


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_random_labels_on_many_levels_do_not_beat_a_constant_guess(n_classes):
    rng = np.random.default_rng(n_classes)
    table = {name: codes(rng, size, 2000) for name, size in zip("abc", (60, 300, 900), strict=True)}
    y = rng.integers(n_classes, size=2000) if n_classes else rng.normal(size=2000)
    facts = gw.fit({**table, "y": y}, "y").inspect()
    assert facts["held_out_rows"] == 2000
    assert facts["score"] > 0.998 * facts["constant_score"]
    assert "beats" not in facts["verdict"][0]


@pytest.mark.parametrize("split_by", [None, "shop"])
@pytest.mark.parametrize("n_folds", [1, 5])
def test_no_label_reaches_its_own_features(split_by, n_folds):
    rng = np.random.default_rng(0)
    table = {"a": codes(rng, 60, 600), "b": codes(rng, 70, 600), "y": rng.normal(size=600)}
    if split_by:
        table["shop"] = codes(rng, 50, 600)
    given = {"table": table, "target": "y", "split_by": split_by, "reading": {}}
    options, settings = FitOptions(**gw.fit.__kwdefaults__ | given), TrainSettings()
    with open_table(table, {}, 1) as source:
        data = load_training_data(source, options, settings, {})
    validation, chosen = make_folds(data, n_folds, 0), [(0,), (1,), (0, 1)]
    training_job = SimpleNamespace(encoding=data.encoding, settings=settings, threads=1)
    rows = replace(validation.training, labels=validation.training.labels.copy())
    validation = replace(validation, training=rows)
    tables, before = target_encoding.encode_folds(training_job, validation, chosen)

    for code, (mean, count) in zip(tables[0].keys - 1, tables[0].values, strict=True):
        own = rows.labels[rows.x[:, 0] == code]
        assert count == len(own)
        assert mean == pytest.approx((own - rows.labels.mean()).sum() / (len(own) + 5), abs=1e-6)

    if n_folds > 1:
        held = np.flatnonzero(validation.fold_ids == 0)
        rows.labels[held] = rows.labels[held[::-1]] + 1
        _, after = target_encoding.encode_folds(training_job, validation, chosen)
        np.testing.assert_array_equal(after[0].training.x, before[0].training.x)
        np.testing.assert_array_equal(after[0].held_out.x, before[0].held_out.x)
    else:
        own = np.flatnonzero(rows.groups == rows.groups[0]) if split_by else [0]
        rows.labels[own] += 100
        _, after = target_encoding.encode_folds(training_job, validation, chosen)
        shift = (after[0].training.x - before[0].training.x)[:, 2::2]
        # The overall mean has risen, which lowers every level's; its own label would raise it.
        assert shift[own].max() <= 0 < shift.max()


def test_a_pair_of_categories_is_learnt_and_shares_its_contribution():
    rng = np.random.default_rng(0)
    a = rng.integers(60, size=4000)
    step = rng.integers(2, size=4000)
    b = (a + step) % 60
    table = {"a": a, "b": b, "y": 2.0 * step + rng.normal(size=4000) / 10}
    model = gw.fit(table, "y", categorical=["a", "b"], set=QUICK)
    assert model.inspect()["score"] < 0.15
    explained = model.explain({"a": a[:50], "b": b[:50]})
    for name in "ab":
        np.testing.assert_allclose(explained[name], step[:50] - 0.5, atol=0.1)


def test_a_slanted_boundary_gets_a_pair_of_numbers(tmp_path):
    table = slanted()
    with_pairs, without = (gw.fit(table, "y", set={**QUICK, **it}) for it in ({}, {"pairs": 0}))
    assert with_pairs.inspect()["score"] < 0.7 * without.inspect()["score"]
    assert without.transform(table).shape[1] == 3
    assert '"a - b"' in with_pairs.export(tmp_path / "model.json")[1].read_text()
    shares = with_pairs.inspect()["importance"]
    assert [shares["a"], shares["b"]] == pytest.approx([0.5, 0.5], abs=0.1)


def test_the_search_does_not_depend_on_threads(tmp_path):
    table = {**slanted(), "d": codes(np.random.default_rng(0), 12, 1500)}
    for threads in (1, 3):
        gw.fit(table, "y", threads=threads, set={"rounds": 20}, out=tmp_path / f"{threads}.gw")
    assert (tmp_path / "1.gw").read_bytes() == (tmp_path / "3.gw").read_bytes()


def test_what_the_user_sets_stands():
    changes = {"max_depth": 2, "eta": 0.4, "max_thresholds": 9, "folds": 3, "pairs": 1}
    facts = gw.fit(slanted(), "y", set={**changes, "rounds": 7}).inspect()
    assert changes.items() <= facts["parameters"].items()
    assert facts["trees"] == 3 * facts["rounds"] == 21


@pytest.mark.parametrize(("noise", "shape"), [(1, (4, 2)), (0, (6, None))])
def test_a_small_table_gets_shallow_trees_unless_its_rule_is_sharp(noise, shape):
    rng = np.random.default_rng(0)
    x = rng.random((5, 400))
    y = 3 * x.sum(axis=0) + rng.normal(size=400) if noise else (x[0] > 0.3) & (x[1] < 0.6)
    chosen = gw.fit({**dict(zip("abcde", x, strict=True)), "y": y}, "y").inspect()["parameters"]
    assert (chosen["max_depth"], chosen.get("max_thresholds")) == shape


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scale_pos_weight": 5}, "no effect with the objective reg:absoluteerror"),
        ({"huber_slope": 3}, "no effect"),
        ({"lambdarank_unbiased": True}, "no effect"),
        ({"top_k": 3}, "cannot be set here"),
        ({"eval_metric": "rmse"}, "Give one"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(changes, message):
    with pytest.raises(gw.GradwoodError, match=message):
        gw.fit(slanted(50), "y", metric="mae", set=changes)


def test_more_rows_than_the_search_saw_get_deeper_trees(monkeypatch):
    monkeypatch.setattr(search, "_MAX_ROWS", 70)  # a fold has 17 times as many
    depth = gw.fit(slanted(), "y", set={"rounds": 5}).inspect()["parameters"]["max_depth"]
    assert depth in (3 + 2, 6 + 2, 9 + 2)


def test_pairs_for_a_sparse_table_are_refused(tmp_path):
    (tmp_path / "rows.txt").write_text("".join(f"{i % 2} 1:{i} 3:{i % 7}\n" for i in range(60)))
    with pytest.raises(gw.GradwoodError, match="sparse table gets no pairs"):
        gw.fit(tmp_path / "rows.txt", set={"pairs": 2})


def test_constraints_rule_out_derived_features():
    table = {**slanted(), "d": codes(np.random.default_rng(0), 12, 1500)}
    groups = {"interaction_constraints": [["a"], ["b", "c", "d"]]}
    assert gw.fit(table, "y", set={**QUICK, **groups}).transform(table).shape[1] == 4
    with pytest.raises(gw.GradwoodError, match="pairs cannot keep to monotone_constraints"):
        gw.fit(table, "y", set={"monotone_constraints": {"a": 1}, "pairs": 2})


@pytest.mark.parametrize(
    "changes", [{}, {"num_parallel_tree": 2}, {"booster": "dart", "rate_drop": 0.3}]
)
def test_the_forest_is_the_mean_of_the_folds(shop, monkeypatch, changes):
    learners, average = [], cv_booster.CVBooster.forest

    def spy(self):
        learners.extend(run.learner for run in self.runs)
        return average(self)

    monkeypatch.setattr(cv_booster.CVBooster, "forest", spy)
    table = shop["multiclass"]
    model = gw.fit(table, "y", set={"eta": 0.8, "patience": 3, "rounds": 15, **changes})
    x = model.transform(table)
    margins = np.mean([it.inplace_predict(x, gw.PredictionType.MARGIN) for it in learners], axis=0)
    expected = np.exp(margins) / np.exp(margins).sum(axis=1, keepdims=True)
    assert len(learners) == 5
    np.testing.assert_allclose(model.predict_proba(table), expected, atol=1e-5)


def test_effort_follows_the_flag_and_the_tables_size():
    facts = gw.fit(slanted(), "y", effort="fast").inspect()
    assert (facts["trees"], facts["held_out_rows"]) == (facts["rounds"], 300)
    settings, label = TrainSettings(), Label("y", "regression")
    tall = Rows(np.broadcast_to(np.float32(0), (10**6, 4)), np.zeros(10**6))
    assert fold_count(settings, label, tall) == 1
    assert fold_count(settings, label, tall.take(np.arange(50_000))) == 5


def test_no_choice_reads_the_clock_without_a_limit(monkeypatch):
    monkeypatch.setattr(job, "monotonic", None)
    assert gw.fit(slanted(), "y", set={"rounds": 3}).inspect()["rounds"] == 3


def test_a_time_limit_that_has_passed_still_gives_a_model(caplog):
    with caplog.at_level(logging.INFO, "gradwood"):
        facts = gw.fit(slanted(), "y", time_limit=1e-6).inspect()
    assert facts["rounds"] == 1
    assert facts["score"] < facts["constant_score"]
    assert "The time limit ended training" in caplog.text


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"model": "tree"}, "Did you mean 'trees'"),
        ({"effort": "hard"}, "one of normal, fast"),
        ({"time_limit": 0}, "time limit.*> 0"),
        ({"time_limit": float("nan")}, "time limit"),
        ({"set": {"target_means": "perhaps"}}, "'target_means'"),
        ({"set": {"folds": 3}, "valid": "a"}, "one split"),
    ],
)
def test_a_bad_request_says_what_to_do(keywords, message):
    with pytest.raises(gw.GradwoodError, match=message):
        gw.fit(slanted(), "y", **keywords)


def test_intervals_cover_their_share_and_widen_with_the_noise():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 10, 9000)
    y = x * (1 + rng.normal(size=9000) / 10)
    model = gw.fit({"x": x[:4000], "y": y[:4000]}, "y", set=QUICK)
    for level, part in itertools.product((0.5, 0.9), (x[4000:] < 4, x[4000:] > 7)):
        lower, upper = model.predict_interval({"x": x[4000:][part]}, level).T
        truth = y[4000:][part]
        assert np.mean((lower <= truth) & (truth <= upper)) == pytest.approx(level, abs=0.04)
    table = model.predict_table({"x": [2.0, 9.0]}, interval=0.9)
    assert table.column_names == ["prediction", "lower", "upper"]
    narrow, wide = np.subtract(table["upper"], table["lower"])
    assert wide > 2 * narrow


@pytest.mark.parametrize("n_rows", [9, 19, 399, 30_000])
def test_a_bound_is_the_conformal_rank_of_the_errors(n_rows):
    errors = np.random.default_rng(0).permutation(np.arange(1.0, n_rows + 1))
    residuals = Residuals.of(Rows(np.zeros((n_rows, 1)), errors), np.zeros(n_rows))
    rank = -(-19 * (n_rows + 1) // 20)
    expected = [n_rows + 1 - rank, rank] if rank <= n_rows else [-n_rows, n_rows]
    assert residuals.bounds(np.zeros(1), 0.9).tolist() == [expected]


def test_an_interval_that_cannot_be_given_says_why(shop, models):
    table = shop["regression"]
    with pytest.raises(gw.GradwoodError, match="is for regression"):
        models["binary"].predict_table(table, interval=0.9)
    with pytest.raises(gw.GradwoodError, match="between 0 and 1"):
        models["regression"].predict_interval(table, 90)
    with pytest.raises(gw.GradwoodError, match="at least 9,999 held-out rows"):
        models["regression"].predict_interval(table, 0.9999)
