"""Text from end to end: what it learns, and what it never sees or stores."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwood as gw
from gradwood.auto.prepare import text_scores
from gradwood.auto.train import run
from gradwood.matrix.forms import to_dense
from gradwood.tables import load, open_source

QUICK = {"rounds": 30, "eta": 0.3, "race": False}
SCRIPTS = {
    "latin": (" ", [a + b + c for a in "bdfgk" for b in "aeiou" for c in ("lm", "rt", "sp")]),
    "chinese": ("", [chr(0x4E00 + 7 * k) + chr(0x6E00 + k) for k in range(75)]),
    "thai": ("", [chr(0xE01 + k % 40) + chr(0xE05 + k // 3) + "าม" for k in range(75)]),
}
pytestmark = pytest.mark.filterwarnings("ignore::gradwood.DataWarning")


def reviews(n=800, script="latin", seed=0):
    """The first word raises the label, and the second lowers it."""
    rng, (gap, words) = np.random.default_rng(seed), SCRIPTS[script]
    drawn, mood = rng.integers(2, 75, size=(n, 6)), rng.integers(3, size=n)
    drawn[mood < 2, 2] = mood[mood < 2]
    return pd.DataFrame(
        {
            "review": [gap.join(words[k] for k in row) for row in drawn],
            "size": rng.normal(size=n),
            "y": np.array([1, -1, 0])[mood] + rng.normal(size=n) / 4,
        }
    )


@pytest.mark.parametrize("script", SCRIPTS)
def test_words_are_learnt_in_any_script(script):
    model, new = gw.fit(reviews(script=script), "y", set=QUICK), reviews(script=script, seed=1)
    assert model.inspect()["columns"]["review"] == "text"
    assert np.std(model.predict(new) - new.y) < 0.36


def test_explanations_and_the_report_credit_the_column_and_its_words(tmp_path):
    table = reviews()
    table.loc[3, "review"] = None
    gw.fit(table, "y", set=QUICK, out=tmp_path / "m.gw")
    model, (good, bad, *_) = gw.load(tmp_path / "m.gw"), SCRIPTS["latin"][1]
    reasons = model.explain(table).to_pandas()
    assert list(reasons) == ["prediction", "baseline", "review", "size"]
    assert_allclose(reasons.iloc[:, 1:].sum(axis=1), reasons.prediction, atol=1e-4)
    pulls = {it["word"]: it["pull"] for it in model.inspect()["words"]["review"][:2]}
    assert pulls[good] > 0 > pulls[bad]
    model.report(tmp_path / "m.html")
    assert f"<span>{good}</span>" in (tmp_path / "m.html").read_text("utf-8")
    assert_array_equal(model.predict(table[5:6]), model.predict(table)[5:6])


@pytest.mark.parametrize("labels", [["no", "yes"], ["a", "b", "c"], [7, 30, 12]])
def test_classes_have_scores(labels):
    table = reviews()
    table["y"] = np.array(labels)[np.digitize(table.y, [0.5, -0.5][: len(labels) - 1][::-1])]
    model = gw.fit(table, "y", set=QUICK)
    assert (model.predict(table) == table.y).mean() > 0.9


def folds_of(table, monkeypatch, **keywords):
    jobs, train = [], run.train_trees
    with monkeypatch.context() as patch:
        patch.setattr(run, "train_trees", lambda job: jobs.append(job) or train(job))
        gw.fit(table, "y", set={"rounds": 1, "race": False}, **keywords)
    return jobs[0].validation.folds


@pytest.mark.parametrize("keywords", [{}, {"time": "size"}, {"effort": "fast"}])
def test_no_label_reaches_its_own_row_or_a_fold_that_holds_it_out(keywords, monkeypatch):
    table = reviews(300)
    row = int(table["size"].idxmax())
    changed, ordered = table.copy(), np.sort(table.y)
    # Folds are stratified, so the label moves without changing its rank.
    changed.loc[row, "y"] = (table.y[row] + ordered[ordered > table.y[row]][0]) / 2
    n_changed = 0
    for old, new in zip(
        *(folds_of(it, monkeypatch, **keywords) for it in (table, changed)), strict=True
    ):
        assert_array_equal(old.training.origins, new.training.origins)
        differs = (to_dense(old.training.x) != to_dense(new.training.x)).any(axis=1)
        assert not differs[old.training.origins == row].any()
        if row not in old.training.origins:
            assert not differs.any()
            assert_array_equal(old.held_out.x, new.held_out.x)
        n_changed += differs.sum()
    assert n_changed or "time" in keywords or keywords.get("effort")


@pytest.mark.parametrize("seed", range(3))
def test_random_labels_do_not_beat_the_constant_guess(seed):
    table = pd.concat([reviews(150, seed=seed)] * 4, ignore_index=True)
    table["y"] = np.random.default_rng(seed + 9).random(600) < 0.5
    facts = gw.fit(table, "y").inspect()
    assert facts["score"] > 0.99 * facts["constant_score"]


def test_a_word_of_two_rows_leaves_no_trace(tmp_path):
    table = reviews()
    table.loc[[0, 1], ["review", "y"]] = "zyxwq zyxwq zyxwq", 9
    model = gw.fit(table, "y", set=QUICK, out=tmp_path / "m.gw", report=tmp_path / "m.html")
    assert all(b"zyxwq" not in path.read_bytes() for path in tmp_path.iterdir())
    assert_array_equal(*model.transform({"review": ["zyxwq", "qqqqq"], "size": [0, 0]}))


def test_copies_of_rows_are_still_noticed():
    model = gw.fit(pd.concat([reviews(200)] * 2), "y", set=QUICK)
    assert any("duplicates" in warning for warning in model.inspect()["warnings"])


@pytest.mark.parametrize(
    "keywords", [{"valid": reviews(seed=1).eval("y = y > 0.5")}, {"query": "search"}]
)
def test_other_splits_score_text(keywords):
    table = reviews().assign(search=np.arange(800) % 40, y=lambda it: it.y > 0.5)
    table["y"] *= 1 if "query" in keywords else True
    facts = gw.fit(
        table, "y", set=QUICK, drop=[] if "query" in keywords else "search", **keywords
    ).inspect()
    assert facts["score"] > 0.93 if "query" in keywords else facts["score"] < 0.35


def test_a_large_table_gives_the_same_bytes_on_any_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(load, "_SMALL_CELLS_IN_FEW_ROWS", 0)
    for threads in 1, 3:
        model = gw.fit(reviews(), "y", set=QUICK, threads=threads, out=tmp_path / f"{threads}.gw")
    assert (tmp_path / "1.gw").read_bytes() == (tmp_path / "3.gw").read_bytes()
    assert model.inspect()["score"] < 0.4


def test_long_text_makes_a_table_large(monkeypatch):
    table = {"remark": ["x" * 42, None, "é" * 21, "short"], "size": [1, 2, 3, 4]}
    for limit, is_large in (20, False), (19, True):
        monkeypatch.setattr(load, "_SMALL_PROSE_BYTES", limit)
        with open_source(table) as source:
            assert load.read_sharded(source).large == is_large
            assert not load.read_sharded(source, reads_text=False).large


@pytest.mark.parametrize("change", [{"terms": "AAAA"}, {"n_topics": 3}, {"vectors": 5}])
def test_a_damaged_vocabulary_is_refused(change, tmp_path):
    gw.fit(reviews(100), "y", set={"rounds": 1}, out=tmp_path / "m.gw")
    with zipfile.ZipFile(tmp_path / "m.gw") as old, zipfile.ZipFile(tmp_path / "n.gw", "w") as new:
        manifest = json.loads(old.read("manifest.json"))
        manifest["schema"]["columns"][0] |= change
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == "manifest.json" else old.read(name))
    with pytest.raises(gw.GradwoodError, match="damaged"):
        gw.load(tmp_path / "n.gw")


def test_a_time_limit_bounds_the_regressions(monkeypatch):
    work, ridge = [], text_scores.ridge

    def counted(matrix, *others):
        work.append(len(matrix.terms) * others[-1])
        return ridge(matrix, *others)

    monkeypatch.setattr(text_scores, "ridge", counted)
    for limit in None, 0.001:
        gw.fit(reviews(), "y", set=QUICK, time_limit=limit)
    assert 10 * work[-1] < work[0]
