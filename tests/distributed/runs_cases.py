"""What each worker does for test_runs.py. It prints what it saw, as JSON."""

import io
import json
import os
import pickle
import signal
import sys
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from launching import listening_addresses

import gradwood as gw
from gradwood import loop
from gradwood.runtime import workers

RANK, FOLDER = int(os.environ["RANK"]), Path(sys.argv[1])
STOP = loop.CallbackAction.STOP


class Summing(loop.Trainable):
    """Each step is an exchange, so workers that disagree about stopping would hang."""

    lr, total = 1.0, 0

    def batches(self, epoch, done):
        return range(done, 3), 3

    def step(self, batch):
        self.total += sum(workers.current().gather(1))
        return 1.0, 1.0

    def state_dict(self):
        return {"total": max(workers.current().gather(self.total))}

    def load_state_dict(self, state):
        self.total = state["total"]

    set_lr = end_epoch = snapshot = restore = lambda *_: None


def at(event, step, action):
    def hook(self, context):
        return action() if context.global_step == step else None

    return type("At", (loop.Callback,), {event: hook})()


def steps_taken(callbacks, **keywords):
    history = loop.MetricsTracker()
    loop.run(Summing(), 4, callbacks, history=history, **keywords)
    return history.steps


def on(rank, *callbacks):
    return list(callbacks) if rank == RANK else []


def exchanges(group):
    counts = np.array([RANK, 2**63], np.uint64)
    group.add_up(counts)
    with gw.distributed() as nested, workers.alone(), gw.distributed() as apart:
        sizes = [nested.size, apart.size]
    return [counts.tolist(), group.gather(RANK), group.from_first(RANK), sizes]


def messages(group):
    """Long and short ones together, and a refusal, with no way to unpickle."""
    with patch.multiple(pickle, loads=None, load=None, Unpickler=None):
        sizes = [len(each) for each in group.gather(np.ones(RANK * 1000))]
        long = group.from_first("é" * 1000 * (1 - RANK))
        try:
            group.on_first((FOLDER / "absent").read_text)
        except FileNotFoundError as refusal:
            return [sizes, long == "é" * 1000, Path(refusal.filename).name]


def addresses(group):
    return sorted(listening_addresses(os.getpid())) if sys.platform == "linux" else None


def stops(group):
    skip = loop.CallbackAction.SKIP_EPOCH
    return [
        steps_taken(on(1, at("on_step_begin", 4, lambda: STOP))),
        steps_taken(on(2, at("on_step_end", 4, lambda: STOP))),
        steps_taken(on(0, at("on_epoch_end", 6, lambda: STOP))),
        steps_taken(on(1, at("on_epoch_begin", 9, lambda: skip))),
        steps_taken([loop.TimeLimit(0 if RANK == 2 else 1000)]),
    ]


def writing(group):
    """Each worker has a folder of its own, as if on its own machine."""
    own, shown = FOLDER / f"disk{RANK}", io.StringIO()
    writers = [loop.Checkpoint(own, every_seconds=0), loop.CSVLogger(own / "log.csv")]
    steps_taken([*writers, loop.Progress(stream=shown), at("on_step_end", 4, lambda: STOP)])
    model = Summing()
    loop.run(model, 4, resume=own if own.exists() else None)
    return [bool(shown.getvalue()), own.exists(), model.total]


def interrupt(group):
    press = at("on_step_begin", 4, lambda: signal.raise_signal(signal.SIGINT))
    steps_taken([loop.Checkpoint(FOLDER / "interrupted", every_epochs=9), *on(1, press)])


def no_checkpoint(group):
    steps_taken([], resume=FOLDER / "absent")


def error(group):
    if RANK == 1:
        raise KeyError("a bad row")
    group.add_up(np.zeros(10**5, np.int64))


def late_error(group):
    if RANK == 2:
        raise gw.GradwoodError("Too late.")


def error_beside_torch(group):
    if RANK == 2:
        raise gw.GradwoodError("No gradients.")
    torch.distributed.all_reduce(torch.zeros(5))


def own_group(group):
    return [group.gather(RANK), torch.distributed.is_initialized()]


def hang(group):
    if RANK == 1:
        time.sleep(4)
    group.gather(None)


def kill(group):
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    group.gather(None)


def attempt(case, timeout=120):
    try:
        with gw.distributed(timeout) as group:
            seen = case(group)
    except (Exception, KeyboardInterrupt) as problem:
        seen = f"{type(problem).__name__}: {problem}"
    print(json.dumps([case.__name__, seen]), flush=True)


os.environ["GLOO_SOCKET_IFNAME"] = "absent0"  # as a cluster sets it, for jobs that span machines
signal.signal(signal.SIGINT, signal.default_int_handler)
for each in (
    exchanges,
    messages,
    addresses,
    stops,
    writing,
    interrupt,
    no_checkpoint,
    error,
    late_error,
):
    attempt(each)
attempt(error_beside_torch)
torch.distributed.init_process_group("gloo")
attempt(own_group)
torch.distributed.barrier()  # it is still the user's
attempt(hang, timeout=2)
torch.distributed.barrier()
attempt(kill)
