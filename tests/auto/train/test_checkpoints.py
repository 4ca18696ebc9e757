"""A broken fit carries on to the bytes of an unbroken one."""

import errno
import logging
import os
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import gradwood as gw
from gradwood import loop
from gradwood.auto.model import gw_file
from gradwood.auto.train import checkpoint, trees
from gradwood.loop.files.state_file import read_state

OUT, CHECKPOINT = Path("m.gw"), Path("m.gw.ckpt")
SETTINGS = {
    "trees": {"rounds": 14, "folds": 2},
    "net": {"net_epochs": 5, "net_width": 16, "net_batch_size": 128, "folds": 2},
}
SETTINGS["blend"] = SETTINGS["trees"] | SETTINGS["net"]


class Crash(Exception):
    pass


class At(loop.Callback):
    """Counts the steps of every stage, and acts after one of them."""

    every_worker = False

    def __init__(self, step=None, action=None):
        self.step, self.action, self.steps = step, action, 0

    def on_step_end(self, context):
        self.steps += 1
        if self.steps == self.step:
            if self.action is None:
                raise Crash
            self.action()


def table(n_rows=600):
    rng = np.random.default_rng(0)
    a, b, level = rng.normal(size=n_rows), rng.normal(size=n_rows), rng.integers(12, size=n_rows)
    y = a * b + level % 3 + rng.normal(size=n_rows) / 3
    return {"a": np.where(b > 1, np.nan, a), "b": b, "c": [f"k{it}" for it in level], "y": y}


def fit(data=None, model="trees", **keywords):
    keywords = {"set": SETTINGS[model], "out": OUT, **keywords}
    gw.fit(data or table(), "y", model=model, **keywords)
    return OUT.read_bytes()


def crash(step, **keywords):
    with pytest.raises(Crash):
        fit(checkpoint_every=0, callbacks=[At(step)], **keywords)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "gradwood")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    path = tmp_path_factory.mktemp("unbroken") / "m.gw"
    gw.fit(table(), "y", set=SETTINGS["trees"], out=path)
    return path.read_bytes()


@pytest.mark.parametrize(("model", "steps"), [("trees", [4, 7]), ("net", [5]), ("blend", [9, 12])])
def test_a_resume_gives_the_same_bytes_and_repeats_nothing(model, steps, monkeypatch):
    if model != "trees":
        pytest.importorskip("torch")
    whole, rest = At(), At()
    expected = fit(model=model, callbacks=[whole])
    for step in steps:
        crash(step, model=model, resume=True)
        monkeypatch.setattr(trees, "search_settings", None)
    assert fit(model=model, resume=True, callbacks=[rest], threads=1) == expected
    assert rest.steps == whole.steps - sum(step - 1 for step in steps)
    assert os.listdir() == [OUT.name]


def test_ctrl_c_leaves_a_checkpoint_that_the_same_call_takes_up(unbroken, caplog):
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint_every=1e9, callbacks=[At(5, lambda: signal.raise_signal(signal.SIGINT))])
    assert os.listdir() == [CHECKPOINT.name]
    Path(f".{CHECKPOINT}.0123abcd.partial").touch()
    Path(f".{OUT}.0123abcd.partial").touch()
    assert fit() == unbroken
    assert "Resuming from m.gw.ckpt, after round 5." in caplog.text
    assert os.listdir() == [OUT.name]


def test_resume_with_no_checkpoint_starts_afresh(unbroken, caplog):
    assert fit(resume=True) == unbroken
    assert "There is no checkpoint at m.gw.ckpt" in caplog.text


def test_another_jobs_checkpoint_is_refused_with_the_difference_named():
    crash(3)
    before, changed, words = CHECKPOINT.read_bytes(), table(), table()
    changed["b"][7] += 1
    words["b"] = words["c"]
    for keywords, message in [
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"set": SETTINGS["trees"] | {"max_depth": 2}}, "max_depth was unset, and is now 2"),
        ({"metric": "mae"}, "metric was rmse, and is now mae"),
        ({"drop": "a"}, "column 'a' was numbers, and is now left out"),
        ({"data": words}, "column 'b' was numbers, and is now categories"),
        ({"data": table(601)}, "number of rows was 600, and is now 601"),
        ({"data": changed}, "the data's checksum was"),
        ({"callbacks": [loop.TimeLimit(9)]}, "callbacks was unset"),
    ]:
        with pytest.raises(gw.GradwoodError, match=message):
            fit(resume=True, **keywords)
    assert CHECKPOINT.read_bytes() == before
    CHECKPOINT.write_bytes(before[:-40])
    with pytest.raises(gw.GradwoodError, match="cut off or damaged"):
        fit(resume=True)


def test_other_validation_rows_are_refused():
    crash(3, valid=table(50), set={"rounds": 9})
    with pytest.raises(gw.GradwoodError, match="data in --valid was"):
        fit(resume=True, valid=table(51), set={"rounds": 9})


def test_a_fresh_run_keeps_another_jobs_checkpoint(unbroken):
    crash(3)
    before = CHECKPOINT.read_bytes()
    fit(seed=1, checkpoint_every=1e9)
    assert CHECKPOINT.read_bytes() == before
    for seed in (1, 2):
        crash(3, seed=seed)
    assert sorted(os.listdir()) == ["m.gw", "m.gw-2.ckpt", "m.gw-3.ckpt", "m.gw.ckpt"]
    assert CHECKPOINT.read_bytes() == before
    for seed in (1, 0, 2):
        rest = At()
        assert (fit(seed=seed, resume=True, callbacks=[rest]) == unbroken) == (seed == 0)
        assert rest.steps == 12
    assert os.listdir() == [OUT.name]


def test_a_checkpoint_never_replaces_a_file_of_another_kind():
    CHECKPOINT.write_text("a net's weights")
    crash(3)
    assert CHECKPOINT.read_text() == "a net's weights"
    fit()
    assert sorted(os.listdir()) == [OUT.name, CHECKPOINT.name]


def test_a_run_that_starts_beside_a_live_one_leaves_it_its_checkpoint(unbroken):
    def beside():
        gw.fit(table(), "b", set={"rounds": 2}, checkpoint=CHECKPOINT, checkpoint_every=0)
        raise Crash

    with pytest.raises(Crash):
        fit(checkpoint_every=0, callbacks=[At(4, beside)])
    rest = At()
    assert fit(resume=True, callbacks=[rest]) == unbroken and rest.steps == 11


@pytest.mark.parametrize("model", ["trees", "net"])
def test_a_refit_resumes_too(model, monkeypatch, caplog):
    if model == "net":
        pytest.importorskip("torch")
    keywords = {"model": model, "set": SETTINGS[model] | {"folds": 1}}
    expected, usual, stages = fit(**keywords), checkpoint.Checkpoints.write, []

    def write(self, stage, *others):
        usual(self, stage, *others)
        stages.append(stage)
        if sum("refit" in it for it in stages) == 3:
            raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(checkpoint.Checkpoints, "write", write)
        fit(checkpoint_every=0, **keywords)
    assert fit(**keywords) == expected
    assert "Resuming from m.gw.ckpt, after the refit" in caplog.text


def fill_disk(monkeypatch):
    """Writes fail in the working folder alone."""
    usual = os.replace

    def replace(source, target):
        if Path(target).resolve().parent == Path.cwd():
            raise OSError(errno.ENOSPC, "No space left on device")
        usual(source, target)

    monkeypatch.setattr(os, "replace", replace)


def test_a_full_disk_loses_nothing(unbroken, monkeypatch, tmp_path_factory):
    spare = tmp_path_factory.mktemp("spare")
    monkeypatch.setattr(tempfile, "tempdir", str(spare))
    OUT.write_bytes(b"the last good model")
    with (
        monkeypatch.context() as disk,
        pytest.warns(UserWarning, match="Could not write the checkpoint") as warned,
        pytest.raises(OSError, match=r"left on device\. The model is in") as raised,
    ):
        fit(checkpoint_every=0, callbacks=[At(4, lambda: fill_disk(disk))])
    assert sum("checkpoint" in str(each.message) for each in warned) == 1
    assert [path.read_bytes() for path in spare.iterdir()] == [unbroken]
    assert [path.stat().st_mode & 0o777 for path in spare.iterdir()] == [0o600]
    assert raised.value.model.task == "regression"
    assert OUT.read_bytes() == b"the last good model"
    assert sorted(os.listdir()) == [OUT.name, CHECKPOINT.name]
    assert read_state(CHECKPOINT)["stages"]["trees"]["position"]["epoch"] == 3
    assert fit(resume=True) == unbroken


def test_a_stage_that_a_callback_has_stopped_stays_stopped(monkeypatch):
    class Stop(loop.Callback):
        def on_epoch_end(self, context):
            return loop.CallbackAction.STOP if context.epoch == 3 else None

    expected = fit(callbacks=[Stop()])
    with monkeypatch.context() as broken, pytest.raises(TypeError):
        broken.setattr(gw_file, "save", None)
        fit(callbacks=[Stop()], checkpoint_every=0)
    assert fit(callbacks=[Stop()], resume=True) == expected


def test_a_memory_limit_changes_no_byte(unbroken, caplog):
    assert fit(memory_limit="1kB", scratch=".") == unbroken
    assert os.listdir() == [OUT.name]
    assert ("--memory-limit is 0.001 MB" in caplog.text) == (sys.platform == "linux")


def test_a_read_only_folder_is_refused_before_training(monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    with pytest.raises(gw.GradwoodError, match=r"Cannot write m\.gw: the folder .* is read-only"):
        fit(callbacks=[At(1)])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"memory_limit": "lots"}, "not an amount of memory"),
        ({"scratch": "absent"}, "no folder absent"),
        ({"checkpoint": "m.gw"}, "would replace a file"),
        ({"checkpoint": "."}, "must be a file"),
        ({"out": None, "resume": True}, "no file for the checkpoint"),
        ({"checkpoint_every": -1}, "at least 0"),
        ({"callbacks": [print]}, "list of gradwood.loop.Callback"),
    ],
)
def test_bad_arguments_are_refused(keywords, message):
    with pytest.raises(gw.GradwoodError, match=message):
        fit(**keywords)
