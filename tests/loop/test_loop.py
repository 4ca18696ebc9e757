import csv
import io
import math
import os
import signal
import threading
import zipfile
from collections import Counter

import numpy as np
import pytest
from loop.kit import Counting, Listener, crash

from gradwood import GradwoodError, loop
from gradwood.loop import CallbackAction
from gradwood.loop.files.state_file import CHECKPOINT, read_state, write_state
from gradwood.runtime.files import write_container

NAN = math.nan


def test_events_and_their_contexts():
    listener = Listener()
    result = loop.run(Counting(2, [4.0, 3.0]), 2, [listener])
    epoch = ["epoch_begin", *["step_begin", "step_end"] * 2, "validation", "epoch_end"]
    assert [name for name, _ in listener.events] == ["train_begin", *epoch * 2, "train_end"]
    for event in ("step_begin", "step_end"):
        places = [(c.epoch, c.step, c.global_step, c.steps_per_epoch) for c in listener.of(event)]
        assert places == [(0, 0, 0, 2), (0, 1, 1, 2), (1, 0, 2, 2), (1, 1, 3, 2)]
    assert [context.loss for context in listener.of("step_end")] == [9, 8, 7, 6]
    last = listener.of("epoch_end")[-1]
    assert (last.loss, last.best_loss, last.val_loss) == (19 / 3, 19 / 3, 3.0)
    assert (last.max_epochs, last.lr, last.metrics) == (2, 0.5, {"gain": -3.0})
    assert result == loop.TrainResult(2, 19 / 3, 19 / 3, False, result.elapsed_secs)


@pytest.mark.parametrize(
    ("event", "nth", "epochs", "steps"),
    [
        ("train_begin", 0, 0, 0),
        ("epoch_begin", 1, 1, 3),
        ("step_begin", 4, 1, 4),
        ("step_end", 4, 1, 5),
        ("step_end", 2, 0, 3),
        ("validation", 1, 2, 6),
        ("epoch_end", 1, 2, 6),
    ],
)
def test_stop(event, nth, epochs, steps):
    model, history, later = Counting(3, [1.0] * 5), loop.MetricsTracker(), Listener()
    result = loop.run(model, 5, [Listener(event, nth), later], history=history)
    assert result.stopped_early and result.final_epoch == len(history.losses) == epochs
    assert history.steps == model.taken == steps
    assert len(later.of(event)) == nth + 1
    if not epochs:
        assert result.final_loss == result.best_loss == 0.0


def test_a_skipped_epoch_asks_for_no_batches():
    model = Counting()
    result = loop.run(model, 3, [Listener("epoch_begin", 1, lambda: CallbackAction.SKIP_EPOCH)])
    assert (model.opened, result.final_epoch, result.stopped_early) == ([0, 2], 2, False)


def test_an_answer_that_is_no_action_is_refused():
    with pytest.raises(GradwoodError, match="returned True"):
        loop.run(Counting(), 1, [Listener("epoch_end", 0, lambda: True)])


def test_tracker_summaries():
    history = loop.MetricsTracker(losses=[NAN, 3.0, 1.0, 2.0, 2.0], val_losses=[2.0, 1.0])
    assert (history.best_loss, history.best_val_loss, history.avg_loss(2)) == (1.0, 1.0, 2.0)
    assert history.is_improving(4) and not history.is_improving(3)
    assert history.is_val_improving(2) and history.is_val_improving(9)


@pytest.mark.parametrize("monitor", [None, "val_loss", "gain"])
@pytest.mark.parametrize(
    ("scores", "min_delta", "epochs", "best"),
    [
        ([3, 2, 2, 2, 0], 0, 4, 1),
        ([3, 2.9, 2.8, 0], 0.5, 3, 0),
        ([NAN, 3, NAN, 2, NAN, NAN, 0], 0, 6, 3),
        ([3, 2, 4], 0, 3, 1),
    ],
)
def test_early_stopping(monitor, scores, min_delta, epochs, best):
    model, stopping = Counting(1, scores), loop.EarlyStopping(2, min_delta, monitor, True)
    for _ in range(2):  # a callback starts afresh in each run
        model.taken = 0
        result = loop.run(model, len(scores), [stopping])
        assert (result.final_epoch, result.stopped_early) == (epochs, epochs < len(scores))
        assert (stopping.best_epoch, model.taken) == (best, best + 1)


def test_nan_alone_uses_up_patience():
    stopping = loop.EarlyStopping(2, restore_best=True)
    assert loop.run(Counting(1, [NAN] * 9), 9, [stopping]).final_epoch == 2
    assert stopping.best_epoch is None


def test_a_score_of_unknown_direction_is_refused_before_any_step():
    model = Counting(1, [1])
    model.maximizes = lambda metric: loop.Trainable.maximizes(model, metric)
    with pytest.raises(GradwoodError, match="maximize=True"):
        loop.run(model, 1, [loop.EarlyStopping(monitor="gain")])
    assert not model.taken
    assert loop.run(model, 1, [loop.EarlyStopping(monitor="gain", maximize=True)]).final_epoch


def test_an_unknown_monitor_is_named():
    with pytest.raises(GradwoodError, match="Did you mean 'gain'"):
        loop.run(Counting(1, [1]), 1, [loop.EarlyStopping(monitor="gian")])


def test_early_stopping_resumes_with_its_counter_best_model_and_verdict(tmp_path):
    def attempt(*others, resume=None):
        model = Counting(1, [3, 1, 2, 2, 2, 0, 0])
        # The checkpoint comes first, yet must hold what the later callback made of the epoch.
        callbacks = [loop.Checkpoint(tmp_path), loop.EarlyStopping(3, restore_best=True), *others]
        result = loop.run(model, 7, callbacks, resume=resume)
        return result.final_epoch, result.stopped_early, model.taken, model.opened

    with pytest.raises(ZeroDivisionError):
        attempt(Listener("step_end", 3, crash))
    assert attempt(resume=tmp_path) == (5, True, 2, [3, 4])
    assert attempt(resume=tmp_path) == (5, True, 2, [])
    assert read_state(tmp_path / "best.ckpt")["model"]["taken"] == 2


@pytest.mark.parametrize(
    ("interval", "saved"),
    [({}, 9), ({"every_epochs": 2}, 6), ({"every_steps": 5}, 10), ({"every_seconds": 0}, 11)],
)
def test_checkpoint_intervals_and_resume(tmp_path, interval, saved):
    callbacks = [loop.Checkpoint(tmp_path, save_best=False, **interval)]
    with pytest.raises(ZeroDivisionError):
        loop.run(Counting(), 5, [*callbacks, Listener("step_begin", 11, crash)])
    assert [path.name for path in tmp_path.iterdir()] == ["last.ckpt"]
    resumed, unbroken, model, listener = (
        *(loop.MetricsTracker() for _ in "ab"),
        Counting(),
        Listener(),
    )
    loop.run(model, 5, [listener], history=resumed, resume=tmp_path)
    loop.run(Counting(), 5, history=unbroken)
    assert resumed == unbroken and len(model.rates) == 15 - saved
    assert listener.of("epoch_begin")[0].epoch == math.ceil(saved / 3)


def test_a_failed_write_is_reported_and_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    fill = Listener("epoch_begin", 1, lambda: monkeypatch.setattr("os.fsync", full_disk))
    with pytest.raises(OSError, match=r"No space.*last\.ckpt"):
        loop.run(Counting(), 3, [loop.Checkpoint(tmp_path, save_best=False), fill])
    assert read_state(tmp_path / "last.ckpt")["model"]["taken"] == 3
    assert len(list(tmp_path.iterdir())) == 1


def test_bad_checkpoints_are_refused(tmp_path):
    with pytest.raises(GradwoodError, match="no checkpoint at"):
        loop.run(Counting(), 1, resume=tmp_path)
    loop.run(Counting(), 1, [loop.Checkpoint(tmp_path)])
    other, path = Counting(), tmp_path / "last.ckpt"
    other.kind = "net"
    with pytest.raises(GradwoodError, match="another kind of model"):
        loop.run(other, 1, resume=path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(GradwoodError, match="cut off or damaged"):
        loop.run(Counting(), 1, resume=path)


@pytest.mark.parametrize(
    "value",
    [{"tuple": 3}, {"dict": [3]}, {"dict": [[[], 1]]}, {"bytes": []}, {"array": "9.npy"}, {}],
)
def test_a_malformed_value_is_damage(tmp_path, value):
    write_container(
        tmp_path / "s", CHECKPOINT.kind, CHECKPOINT.version, {"state": {"dict": [["x", value]]}}, {}
    )
    with pytest.raises(GradwoodError, match="is damaged"):
        read_state(tmp_path / "s")


def test_a_bug_in_loading_is_not_called_damage(tmp_path):
    loop.run(Counting(), 1, [loop.Checkpoint(tmp_path)])
    model = Counting()
    model.load_state_dict = lambda state: len(None)
    with pytest.raises(TypeError):
        loop.run(model, 2, resume=tmp_path)


def test_state_files_keep_types_and_hold_no_pickle(tmp_path):
    state = {
        "plain": [None, True, 2**70, -math.inf, "é", (1, [2.5])],
        7: {(0, "a"): b"\x00", "tuple": Counter({3: 1})},
        "array": np.arange(6, dtype=np.uint32).reshape(2, 3),
    }
    write_state(tmp_path / "s", state)
    assert repr(read_state(tmp_path / "s")) == repr(state)
    assert zipfile.ZipFile(tmp_path / "s").namelist() == ["manifest.json", "0.bin", "1.npy"]
    with pytest.raises(GradwoodError, match="can't hold a function"):
        write_state(tmp_path / "s", {"f": crash})
    with pytest.raises(GradwoodError, match="can't hold a NumPy array of objects"):
        write_state(tmp_path / "s", {"f": np.array([crash])})


def test_ctrl_c_finishes_the_step_saves_and_is_then_raised(tmp_path):
    model, usual = Counting(), signal.getsignal(signal.SIGINT)
    press = Listener("step_begin", 4, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        loop.run(model, 9, [loop.Checkpoint(tmp_path, every_epochs=100), press])
    assert model.taken == read_state(tmp_path / "last.ckpt")["model"]["taken"] == 5
    assert signal.getsignal(signal.SIGINT) is usual


def test_a_second_ctrl_c_does_not_wait():
    model = Counting()
    press = Listener("step_begin", 4, lambda: [signal.raise_signal(signal.SIGINT) for _ in "ab"])
    with pytest.raises(KeyboardInterrupt):
        loop.run(model, 9, [press])
    assert model.taken == 4


def test_sigterm_reaches_the_programs_own_handler_after_the_checkpoint(tmp_path):
    seen = []
    usual = signal.signal(signal.SIGTERM, lambda *_: seen.extend(tmp_path.iterdir()))
    try:
        send = Listener("step_begin", 0, lambda: signal.raise_signal(signal.SIGTERM))
        result = loop.run(Counting(), 9, [loop.Checkpoint(tmp_path), send])
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert result.stopped_early and seen == [tmp_path / "last.ckpt"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, -15), (signal.SIGINT, 0)])
def test_a_forked_worker_can_be_terminated_but_outlives_ctrl_c(number, status):
    statuses = []

    def fork():
        if child := os.fork():
            statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            return
        try:
            signal.raise_signal(number)
            os._exit(0)
        finally:
            os._exit(1)

    loop.run(Counting(), 1, [Listener("step_begin", 0, fork)])
    assert statuses == [status]


def test_workers_that_the_same_signal_killed_do_not_break_the_step(tmp_path):
    def complain(*_):
        raise RuntimeError("A worker was killed")

    def kill_the_group():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGCHLD)

    usual = signal.signal(signal.SIGCHLD, complain)
    try:
        with pytest.raises(KeyboardInterrupt):
            callbacks = [Listener("step_begin", 0, kill_the_group), loop.Checkpoint(tmp_path)]
            loop.run(Counting(), 2, callbacks)
    finally:
        assert signal.signal(signal.SIGCHLD, usual) is complain
    assert (tmp_path / "last.ckpt").exists()


def test_it_runs_off_the_main_thread():
    model = Counting()
    thread = threading.Thread(target=loop.run, args=(model, 2))
    thread.start()
    thread.join()
    assert model.taken == 6


@pytest.mark.parametrize(("length", "epochs"), [(1, 1), (3, 0)])
def test_time_limit_stops_after_a_step(length, epochs):
    model = Counting(length)
    result = loop.run(model, 9, [loop.TimeLimit(0)])
    assert (model.taken, result.final_epoch, result.stopped_early) == (1, epochs, True)
    assert not loop.run(model, 2, [loop.TimeLimit(1e6)]).stopped_early


@pytest.mark.parametrize(
    ("per", "rates", "used"),
    [("epoch", [3, 2], [3, 3, 2, 2]), ("step", [4, 3, 2, 1], [4, 3, 2, 1])],
)
def test_a_schedule_sets_the_rate_and_is_not_asked_past_the_end(per, rates, used):
    model = Counting(2)
    loop.run(model, 2, [loop.Schedule(rates.__getitem__, per)])
    assert model.rates == used


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: loop.Schedule(0.1),
        lambda: loop.Schedule(abs, "batch"),
        lambda: loop.run(Counting(), 1, [loop.Schedule(lambda _: NAN)]),
        lambda: loop.run(Counting(), -1),
        lambda: loop.EarlyStopping(-1),
        lambda: loop.Checkpoint("folder", every_steps=0),
        lambda: loop.Progress(0),
        lambda: loop.TimeLimit(NAN),
    ],
)
def test_bad_settings(misuse):
    with pytest.raises(GradwoodError):
        misuse()


@pytest.mark.parametrize(
    ("length", "own", "places"),
    [
        (3, None, ["1/2 step 2/3", "1/2", "2/2 step 1/3", "2/2 step 3/3", "2/2"]),
        (3, 5, ["1/2", "2/2 step 2/3", "2/2"]),
        (1, 5, ["2/2"]),
    ],
)
def test_progress_prints_plain_lines_off_a_terminal(capsys, length, own, places):
    loop.run(Counting(length, [2.0, 1.5]), 2, [loop.Progress(own)], log_interval=2)
    out, errors = capsys.readouterr()
    assert [line.split("  ")[0] for line in errors.splitlines()] == [f"epoch {p}" for p in places]
    assert "val_loss 1.5" in errors and "left" in errors and "\x1b" not in errors and not out


def test_progress_draws_a_bar_and_gives_the_cursor_back(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    with pytest.raises(ZeroDivisionError):
        loop.run(Counting(), 2, [loop.Progress(stream=terminal), Listener("step_end", 4, crash)])
    text = terminal.getvalue()
    assert "━" in text and "left" in text and text.rfind("\x1b[?25h") > text.rfind("\x1b[?25l")


def test_a_resumed_csv_log_equals_the_unbroken_one(tmp_path):
    def logged(name, *others, resume=None):
        callbacks = [loop.CSVLogger(tmp_path / name, 2), *others]
        loop.run(Counting(3, [3.0, 2.0, 1.0]), 3, callbacks, resume=resume)
        with open(tmp_path / name, newline="") as stream:
            return [row | {"elapsed_secs": ""} for row in csv.DictReader(stream)]

    rows = logged("unbroken.csv")
    assert [row["step"] for row in rows] == ["2", "3", "4", "6", "6", "8", "9"]
    assert (rows[0]["step_loss"], rows[0]["gain"], rows[-1]["gain"]) == ("8.0", "", "-1.0")
    with pytest.raises(ZeroDivisionError):
        logged("a.csv", loop.Checkpoint(tmp_path, every_steps=5), Listener("step_end", 7, crash))
    assert logged("a.csv", resume=tmp_path) == rows


def test_tensorboard_reads_the_log(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    model = Counting(3, [3.0, 2.0, 1.0])
    callbacks = [loop.TensorBoardLogger(tmp_path / "log"), loop.Checkpoint(tmp_path)]
    loop.run(model, 2, callbacks)
    loop.run(model, 3, callbacks, resume=tmp_path)
    events = reader.EventAccumulator(str(tmp_path / "log")).Reload().Scalars("val_loss")
    assert [(event.step, event.value) for event in events] == [(3, 3.0), (6, 2.0), (9, 1.0)]


def test_a_second_call_keeps_a_better_checkpoint_from_the_first(tmp_path):
    model, history, callbacks = (
        Counting(1, [1.0]),
        loop.MetricsTracker(),
        [loop.Checkpoint(tmp_path)],
    )
    loop.run(model, 1, callbacks, history=history)
    model.scores = [2.0]
    loop.run(model, 1, callbacks, history=history)
    assert read_state(tmp_path / "best.ckpt")["model"]["taken"] == 1


def test_time_left_in_a_stream_goes_by_the_last_epochs_length(capsys):
    progress = loop.Progress(1)
    progress.on_epoch_end(loop.CallbackContext(0, 2, 4, None, 4, elapsed_secs=40))
    progress.on_step_end(loop.CallbackContext(1, 2, 0, None, 4, elapsed_secs=50))
    assert [line[-12:-5] for line in capsys.readouterr().err.splitlines()] == ["0:00:40", "0:00:30"]
