"""No run destroys another's checkpoints or logs."""

import csv
import os
import shutil

import pytest
from loop.kit import Counting, Listener, crash

from gradwood import loop
from gradwood.loop.files.state_file import read_state

SCORES = [3.0, 1.0, 2.0, 2.0, 2.0, 0.5]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(epochs, *callbacks, resume=None, length=2, **keywords):
    model = Counting(length, SCORES)
    loop.run(model, epochs, callbacks, resume=resume, **keywords)
    return model


def steps_in(folder="run"):
    names = (name for name in os.listdir(folder) if not name.endswith(".lock"))
    return {name[:-5]: read_state(f"{folder}/{name}")["model"]["taken"] for name in names}


def steps_logged(path):
    with open(path, newline="") as stream:
        return [int(row["step"]) for row in csv.DictReader(stream)]


def test_a_fresh_run_has_the_usual_names_and_the_earlier_one_is_kept(caplog):
    run(4, earlier := loop.Checkpoint("run"))
    assert not caplog.text
    run(1, saver := loop.Checkpoint("run"))
    assert "last-2.ckpt and run/best-2.ckpt" in caplog.text
    assert (earlier.best_path.name, saver.best_path.name) == ("best-2.ckpt", "best.ckpt")
    assert loop.Checkpoint("run").last_path == saver.last_path
    assert run(3, loop.Checkpoint("run"), resume="run").opened == [1, 2]
    assert steps_in() == {"last-2": 8, "best-2": 4, "last": 6, "best": 4}
    assert len(os.listdir("run")) == 4


def test_a_run_that_fails_before_its_first_checkpoint_renames_nothing():
    run(4, loop.Checkpoint("run"))
    with pytest.raises(ZeroDivisionError):
        run(1, loop.Checkpoint("run"), Listener("step_begin", 0, crash))
    assert steps_in() == {"last": 8, "best": 4}


@pytest.mark.parametrize("name", ["last.ckpt", "best.ckpt"])
def test_a_file_that_is_no_checkpoint_keeps_its_name(tmp_path, caplog, name):
    (tmp_path / name).write_text("another library's")
    run(1, saver := loop.Checkpoint(tmp_path))
    assert (tmp_path / name).read_text() == "another library's"
    assert saver.last_path.name == "last-2.ckpt" and str(saver.last_path) in caplog.text


def test_the_newest_is_the_last_written_whatever_its_name_or_the_files_times():
    run(2, loop.Checkpoint("run", save_best=False))
    run(1, loop.Checkpoint("run", save_best=False))
    run(3, loop.Checkpoint("run", save_best=False), resume="run/last-2.ckpt")
    os.utime("run/last-2.ckpt", (0, 0))
    assert steps_in() == {"last-2": 6, "last": 2} and run(4, resume="run").opened == [3]


@pytest.mark.parametrize("source", ["run/best.ckpt", "older.ckpt", "other"])
def test_resuming_from_another_checkpoint_keeps_the_later_one(source):
    run(2, loop.Checkpoint("other"))
    run(2, loop.Checkpoint("run"))
    shutil.copy("run/last.ckpt", "older.ckpt")
    run(5, loop.Checkpoint("run"), resume="run")
    run(3, loop.Checkpoint("run"), resume=source)
    best = {} if source == "older.ckpt" else {"best": 4}
    assert steps_in() == {"last-2": 10, "best-2": 4, "last": 6} | best


def test_a_best_checkpoint_alone_is_kept():
    with pytest.raises(ZeroDivisionError):
        run(5, loop.Checkpoint("run", every_epochs=9), Listener("epoch_begin", 2, crash))
    run(1, loop.Checkpoint("run"))
    assert steps_in() == {"best-2": 4, "last": 2, "best": 2}


@pytest.mark.parametrize("resume", [None, "run"])
def test_two_live_runs_keep_apart_before_either_has_written(resume):
    def writers():
        return loop.Checkpoint("run", save_best=False), loop.CSVLogger("log.csv")

    def second():
        run(2, *writers(), resume=resume)

    if resume:
        run(1, *writers())
    run(3, *writers(), Listener("step_begin", 0, second), resume=resume)
    assert steps_in() == {"last": 6, "last-2": 4}
    assert sorted(map(steps_logged, ["log.csv", "log-2.csv"])) == [[2, 4], [2, 4, 6]]


def test_a_second_call_keeps_its_names_unless_another_run_has_gone_on_from_them():
    model, history, saver = Counting(2, SCORES), loop.MetricsTracker(), loop.Checkpoint("run")
    for _ in range(2):
        loop.run(model, 1, [saver], history=history)
    assert steps_in() == {"last": 4, "best": 2}
    run(5, loop.Checkpoint("run"), resume="run")
    loop.run(model, 1, [saver], history=history)
    assert (steps_in()["last"], steps_in()["last-2"]) == (6, 12)


def test_a_second_call_finds_its_files_after_another_run_has_renamed_them():
    model, history, saver = Counting(2, SCORES), loop.MetricsTracker(), loop.Checkpoint("run")
    loop.run(model, 1, [saver], history=history)
    run(5, loop.Checkpoint("run"))
    loop.run(model, 1, [saver], history=history)
    assert steps_in() == {"last": 10, "best": 4, "last-2": 4, "best-2": 2}


def test_one_callback_in_two_runs_and_two_callbacks_in_one():
    savers = loop.Checkpoint("run", save_best=False), loop.Checkpoint("run", every_epochs=9)
    run(3, *savers)
    run(1, *savers)
    assert steps_in() == {"last-2": 6, "best-2": 4, "last": 2, "best": 2}


@pytest.mark.parametrize("content", [b"id,price\n1,2\n", b"\xff\x00", b"epoch,step\n"])
def test_a_csv_log_keeps_the_file_that_has_its_name(tmp_path, caplog, content):
    (tmp_path / "log.csv").write_bytes(content)
    run(2, logger := loop.CSVLogger("log.csv"), loop.Checkpoint("run"))
    run(1, loop.CSVLogger("log.csv"))
    run(3, loop.CSVLogger("log.csv"), resume="run")
    assert (tmp_path / "log.csv").read_bytes() == content and str(logger.path) in caplog.text
    assert [steps_logged(f"log-{n}.csv") for n in (2, 3)] == [[2, 4, 6], [2]]


def test_a_csv_log_uses_an_empty_file_and_carries_on_in_a_second_call(tmp_path):
    (tmp_path / "log.csv").touch()
    logger, history = loop.CSVLogger("log.csv"), loop.MetricsTracker()
    for _ in range(2):
        run(1, logger, history=history)
    assert os.listdir() == ["log.csv"] and steps_logged("log.csv") == [2, 4]


def test_a_fork_gets_a_log_of_its_own_and_each_run_finds_its_own_again():
    def writers():
        return loop.CSVLogger("log.csv"), loop.Checkpoint("run")

    run(4, *writers())
    run(3, *writers(), resume="run/best.ckpt")
    run(5, *writers(), resume="run/last-2.ckpt")
    run(4, *writers(), resume="run/last.ckpt")
    assert [steps_logged(name) for name in sorted(os.listdir())[:-1]] == [
        [2, 4, 6, 8],
        [2, 4, 6, 8, 10, 10],  # the tenth step has a line too
    ]


def test_two_runs_from_one_finished_checkpoint_keep_both_logs():
    run(1, loop.CSVLogger("log.csv"), loop.Checkpoint("run"))
    for epochs in (3, 2):
        run(epochs, loop.CSVLogger("log.csv"), resume="run")
    assert (steps_logged("log.csv"), steps_logged("log-2.csv")) == ([2, 4, 6], [2, 4])


def test_a_row_written_after_the_closing_checkpoint_is_not_taken_for_another_runs():
    run(3, loop.CSVLogger("log.csv", 2), loop.Checkpoint("run"), length=1)
    run(4, loop.CSVLogger("log.csv", 2), loop.Checkpoint("run"), length=1, resume="run")
    assert sorted(os.listdir()) == ["log.csv", "run"] and steps_logged("log.csv") == [2, 4]


def test_tensorboard_shows_each_run_whole():
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def writers():
        return loop.TensorBoardLogger("log"), loop.Checkpoint("run")

    run(4, *writers())
    with pytest.raises(ZeroDivisionError):
        run(3, *writers(), Listener("epoch_end", 1, crash))
    run(3, *writers(), resume="run")
    run(3, *writers(), resume="run/best.ckpt")
    logs = (reader.EventAccumulator(name).Reload() for name in ("log", "log/run-2", "log/run-3"))
    steps = [[event.step for event in log.Scalars("val_loss")] for log in logs]
    assert steps == [[2, 4, 6, 8], [2, 4, 6], [6]]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_names_the_log():
    def fill():
        with open("/dev/full", "w") as full:
            os.dup2(full.fileno(), logger._stream.fileno())

    logger = loop.CSVLogger("log.csv")
    with pytest.raises(OSError, match=r"No space.*log\.csv"):
        run(3, logger, loop.Checkpoint("run"), Listener("epoch_begin", 1, fill))
    assert sorted(os.listdir()) == ["log.csv", "run"]
