"""Every file that a release wrote opens, whole, and gives the answers that it gave then."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from formats import pickled, released
from numpy.testing import assert_allclose, assert_array_equal

import gradwood as gw
from gradwood import xgb

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.npz"))
# A net's sums round differently from one processor to another, and training magnifies that.
TOLERANCES = {"classes": 1e-6, "numbers": 1e-6, "blend": 1e-2}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    shutil.copytree(request.param, tmp_path / "files")
    monkeypatch.chdir(tmp_path / "files")
    with np.load("expected.npz") as arrays:
        return dict(arrays)


def test_this_version_has_its_files():
    assert gw.__version__ in [path.name for path in RELEASES]


@pytest.mark.parametrize("name", released.FITS)
def test_a_model_opens(expected, name):
    if name == "blend":
        pytest.importorskip("torch")
    model = gw.load(f"{name}.gw")
    assert_allclose(released.answers(model), expected[name], atol=1e-5)
    facts = model.inspect()
    assert (facts["target"], facts["rows"]) == (released.FITS[name]["target"], 300)
    assert facts["columns"]["sold"] == "datetime" and facts["score"] < facts["constant_score"]


@pytest.mark.parametrize("name", released.MEANINGS)
def test_a_model_keeps_the_meanings_of_its_columns(expected, name):
    if name not in expected:
        pytest.skip("that release had no such meanings")
    found = released.answers(gw.load(f"{name}.gw"), "meanings.parquet")
    assert_allclose(found, expected[name], atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", released.USES)
def test_a_model_keeps_its_text_trend_and_decisions(expected, name):
    if name not in expected:
        pytest.skip("that release had no such models")
    model = gw.load(f"{name}.gw")
    assert_allclose(released.use_answers(model), expected[name], rtol=1e-5, atol=1e-6)
    assert model.drift("uses.csv")["moved"] == []


def test_a_model_saved_again_predicts_the_same(expected):
    gw.load("numbers.gw").save("again.gw")
    assert_allclose(released.answers(gw.load("again.gw")), expected["numbers"], atol=1e-5)


@pytest.mark.parametrize("name", ["classes", "blend"])
def test_a_killed_fit_resumes(expected, name, caplog):
    if name == "blend":
        pytest.importorskip("torch")
    with caplog.at_level("INFO", "gradwood"):
        model = released.fit(name, checkpoint=f"{name}.gw.ckpt", resume=True)
    assert "Resuming from" in caplog.text
    assert_allclose(released.answers(model), expected[name], atol=TOLERANCES[name])


def test_a_killed_fit_of_version_1_reads_its_columns_as_it_did(tmp_path, monkeypatch):
    """0.1.0 wrote these files, for a table whose every column now means something else."""
    shutil.copytree(Path(__file__).with_name("0.1.0-columns"), tmp_path / "files")
    monkeypatch.chdir(tmp_path / "files")
    keywords = {"set": released.TREES, "out": "m.gw", "metric": "auc"}
    fresh = gw.fit("table.parquet", "y", **keywords)
    assert fresh.positive == "fraud" and Path("m.gw.ckpt").exists()
    gw.fit("table.parquet", "y", resume=True, **keywords)
    assert_allclose(gw.load("m.gw").predict_proba("table.parquet"), np.load("m.npy"), atol=1e-6)


@pytest.mark.parametrize("name", released.BOOSTERS)
def test_a_booster_and_a_matrix_open(expected, name):
    data = xgb.DMatrix("matrix.buffer")
    assert_array_equal(data.get_label(), released.matrix().get_label())
    assert_allclose(xgb.Booster(model_file=name).predict(data), expected[name], atol=1e-6)


def test_pickled_estimators_open(expected):
    x, _ = released.features()
    for name, estimator in pickle.loads(Path("estimators.pickle").read_bytes()).items():
        assert_allclose(estimator.predict(x), expected[f"{name} estimator"], atol=1e-6)


def test_a_learner_resumes(expected):
    predictions, result = released.boost(6, "run", resume="learner.ckpt")
    assert result.final_epoch == 6
    assert_allclose(predictions, expected["learner"], atol=1e-6)


def test_a_trainer_resumes_and_loads(expected):
    pytest.importorskip("torch")
    resumed, inputs, batches = released.trainer()
    resumed.add_callback(gw.loop.Checkpoint("run", save_best=False))
    resumed.train(4, batches, resume="trainer.ckpt")
    loaded, *_ = released.trainer()
    loaded.load("weights.safetensors")
    for trainer in resumed, loaded:
        assert_allclose(trainer.predict(inputs), expected["trainer"], atol=1e-3)


def test_a_checkpoint_of_version_3_and_a_saved_step_open():
    pytest.importorskip("torch")
    from formats import by_steps

    resumed = by_steps.trained(resume=by_steps.FOLDER / "last.ckpt")
    unbroken = by_steps.trained()
    assert_allclose(resumed.metrics.val_losses, unbroken.metrics.val_losses, rtol=1e-4)
    assert_allclose(resumed.metrics.metrics["gap"], unbroken.metrics.metrics["gap"], rtol=1e-4)
    net = by_steps.make_net()
    blame = gw.debug.replay(by_steps.FOLDER / "failed-step.ckpt", lambda b: net(b[0]).log().mean())
    assert (blame.operation, blame.iteration, blame.examples) == ("aten.addmm", 0, (1,))


@pytest.fixture
def objects(expected):
    pytest.importorskip("torch")
    return pickle.loads(Path("objects.pickle").read_bytes())


def test_pickled_matrices_train_the_same_model(objects):
    for name, fresh in pickled.matrices().items():
        learners = [pickled.trained(data)[0] for data in (fresh, objects[name])]
        assert_array_equal(learners[0].predict(fresh), learners[1].predict(objects[name]), name)


def test_pickled_callbacks_run(objects):
    data = pickled.matrices()["dense"]
    _, result = pickled.trained(data)
    assert objects["result"].final_epoch == result.final_epoch
    evals = [(data, "all")]
    objects["learner"].train(data, 2, evals=evals, callbacks=objects["callbacks"])
    assert Path("run/last.ckpt").exists() and Path("run.csv").exists()
    frame = objects["frame"]
    booster = xgb.train({}, frame, 2, evals=[(frame, "all")], callbacks=objects["xgb callbacks"])
    assert booster.best_iteration == 1


def test_pickled_categories_folds_and_contexts_open():
    stored = pickle.loads(Path(__file__).with_name("0.1.0-derived.pickle").read_bytes())
    fresh = pickled.derived()
    assert stored["estimator"].feature_types == fresh["estimator"].feature_types
    assert_allclose(*(each["estimator"].predict(pickled.TOWNS) for each in (stored, fresh)))
    for folds in zip(stored["cv"].cvfolds, fresh["cv"].cvfolds, strict=True):
        assert_allclose(*(fold.predict(fold.dtest) for fold in folds))
    assert (stored["context"], stored["iterator base"]) == (fresh["context"], xgb.DataIter)


def test_a_pickled_trainer_trains_on():
    pytest.importorskip("torch")
    stored = pickle.loads(Path(__file__).with_name("0.1.0-trainer.pickle").read_bytes())
    fresh, batches = pickled.trainer()
    copied = pickle.loads(pickle.dumps(fresh))
    for trainer in fresh, stored, copied:
        trainer.train(2, batches, val_fn=batches)
        assert_allclose(trainer.metrics.metrics["mae"], fresh.metrics.metrics["mae"], rtol=1e-5)
        assert len(trainer.metrics.metrics["mae"]) == 3


def test_encodings_of_exact_values_and_shared_trees_predict_as_they_did():
    model = gw.load(Path(__file__).parent / "0.2.0" / "recurring.gw")
    rows = {"item": [0, 3.5, 7, 1.0], "price": [0, 0.25, 0.5, 9]}
    assert model.transform(rows)[:, 6].tolist() == [17, 13, 11, 0]
    expected = [0.382452, 0.382452, 0.277126, 0.279749]
    assert_allclose(model.predict_proba(rows)[:, 0], expected, atol=1e-6)


def test_bounds_still_reach_the_level_of_a_sudden_ending():
    """The target was 99 and 101 in turn, and 50 at the last time."""
    model = gw.load(Path(__file__).parent / "0.3.0" / "ending.gw")
    assert_allclose(model.predict_interval({"t": [60]}), [[48.484, 101.004]], atol=1e-3)
