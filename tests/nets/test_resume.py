import random
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from nets.kit import assert_same_bits, make_batches, make_net, make_trainer, on
from torch.utils.data import DataLoader, TensorDataset

import gradwood as gw
from gradwood import loop
from gradwood.loop.files.state_file import read_state

DATA = TensorDataset(*make_batches(18)[0])


def shuffled():
    loader = DataLoader(DATA, 4, shuffle=True)
    return lambda: loader


def with_generator():
    loader = DataLoader(DATA, 4, shuffle=True, generator=torch.Generator().manual_seed(5))
    return lambda: loader


def reseeded():
    return lambda: with_generator()()


def augmented():
    def batch_fn():
        for rows in np.array_split(np.random.permutation(18), 5):
            inputs, targets = DATA[rows]
            yield inputs + torch.randn(4) * random.random() + np.random.normal(), targets

    return batch_fn


class Cursor:
    """A loader whose order depends on a stream of its own, and which says where it is."""

    def __init__(self, rewinds):
        self.rewinds, self.state = rewinds, {"epoch": 0, "next": 0}

    def __iter__(self):
        parts = np.array_split(np.random.default_rng(self.state["epoch"]).permutation(18), 5)
        while self.state["next"] < 5:
            self.state["next"] += 1
            yield DATA[parts[self.state["next"] - 1]]
        if self.rewinds:
            self.state = {"epoch": self.state["epoch"] + 1, "next": 0}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def stateful():
    loader = Cursor(rewinds=True)
    return lambda: loader


def stateful_and_new_each_epoch():
    return lambda: Cursor(rewinds=False)


class Killed(Exception):
    pass


def kill_at(step):
    def hook(context):
        if context.global_step == step:
            raise Killed

    return on("step_end", hook)


def train(source, *callbacks, resume=None, optimizer=None, **config):
    net = make_net(noisy=True)
    optimizer = optimizer and optimizer(net.parameters(), lr=0.01)
    config = {"seed": 99 if resume else 1, "gradient_accumulation_steps": 2} | config
    trainer = make_trainer(net, *callbacks, optimizer=optimizer, **config)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(trainer.optimizer, [2, 7], 0.5)
    trainer.add_callback(loop.Schedule(scheduler, "step"))
    trainer.add_callback(loop.EarlyStopping(9, restore_best=True))
    trainer.train(3, source(), net, val_fn=shuffled(), resume=resume)
    return net, trainer.metrics


def assert_resumes_exactly(folder, source, step, interval, **options):
    expected, history = train(source, **options)
    with pytest.raises(Killed):
        train(
            source, loop.Checkpoint(folder, save_best=False, **interval), kill_at(step), **options
        )
    net, resumed = train(source, resume=folder, **options)
    assert_same_bits(net, expected)
    assert resumed == history


@pytest.mark.parametrize(
    "source", [shuffled, augmented, with_generator, reseeded, stateful, stateful_and_new_each_epoch]
)
@pytest.mark.parametrize(
    ("step", "interval"),
    [(3, {"every_steps": 3}), (8, {"every_steps": 7}), (7, {"every_epochs": 1})],
    ids=["inside a window", "inside an epoch", "between epochs"],
)
def test_resume_gives_the_same_bits(tmp_path, source, step, interval):
    assert_resumes_exactly(tmp_path, source, step, interval)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize(
    "options",
    [{"optimizer": torch.optim.AdamW}, {"optimizer": torch.optim.LBFGS}, {"precision": "float16"}],
)
def test_resume_with_other_optimizers_and_loss_scaling(tmp_path, options):
    assert_resumes_exactly(tmp_path, shuffled, 9, {"every_steps": 8}, **options)


@pytest.mark.parametrize("source", [shuffled, augmented])
@pytest.mark.parametrize("step", [6, 9])
def test_resume_after_ctrl_c_twice_over(tmp_path, source, step):
    def interrupt_at(step):
        def hook(context):
            if context.global_step == step:
                signal.raise_signal(signal.SIGINT)

        return loop.Checkpoint(tmp_path, every_epochs=50, save_best=False), on("step_begin", hook)

    with pytest.raises(KeyboardInterrupt):
        train(source, *interrupt_at(step))
    with pytest.raises(KeyboardInterrupt):
        train(source, *interrupt_at(step + 1), resume=tmp_path)
    assert_same_bits(train(source, resume=tmp_path)[0], train(source)[0])


def test_sigterm_saves_and_then_kills(tmp_path):
    program = """
import os, signal, sys, torch, gradwood as gw
weight = torch.ones(1, requires_grad=True)
optimizer = type("Idle", (), {"param_groups": [{"params": [weight], "lr": 1}],
                              "step": lambda _: None, "state_dict": lambda _: {}})()
def forward(inputs):
    if inputs == 3:
        os.kill(os.getpid(), signal.SIGTERM)
    return weight
trainer = gw.Trainer([weight], optimizer)
trainer.set_loss(lambda outputs, _: outputs.sum())
trainer.add_callback(gw.loop.Checkpoint(sys.argv[1]))
trainer.train(5, lambda: [(step, [0]) for step in range(9)], forward)
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == -signal.SIGTERM
    assert read_state(tmp_path / "last.ckpt")["history"]["steps"] == 4


def test_buffers_are_saved_when_only_the_parameters_were_given(tmp_path):
    def trained(epochs, resume=None):
        net = make_net(noisy=True)
        trainer = gw.Trainer(list(net.parameters()), gw.optim.SGD(net.parameters(), lr=0.1))
        trainer.set_loss(torch.nn.MSELoss())
        trainer.add_callback(loop.Checkpoint(tmp_path))
        trainer.train(epochs, shuffled(), lambda inputs: net(inputs), resume=resume)
        return net

    expected = trained(2)
    trained(1)
    assert_same_bits(trained(2, tmp_path), expected)


def test_a_loader_that_breaks_the_contract_gets_a_warning(tmp_path, recwarn):
    net, loader = make_net(), DataLoader(DATA, 9, in_order=False)
    make_trainer(net).train(1, lambda: loader, net)
    make_trainer(net, loop.Checkpoint(tmp_path)).train(1, shuffled(), net)
    assert not recwarn.list
    with pytest.warns(UserWarning, match="in_order=False"):
        make_trainer(net, loop.Checkpoint(tmp_path)).train(1, lambda: loader, net)


@pytest.mark.parametrize("began", [None, 0.05])
def test_a_resumed_run_clips_as_it_began_unless_told(tmp_path, began):
    with pytest.raises(Killed):
        train(shuffled, loop.Checkpoint(tmp_path), kill_at(7), max_grad_norm=began)
    expected, _ = train(shuffled, max_grad_norm=began)
    assert_same_bits(train(shuffled, resume=tmp_path)[0], expected)
    told, _ = train(shuffled, resume=tmp_path, max_grad_norm=None if began else 0.05)
    assert not torch.equal(told[0].weight, expected[0].weight)


def test_a_checkpoint_of_another_run_is_refused(tmp_path):
    with pytest.raises(Killed):
        train(shuffled, loop.Checkpoint(tmp_path, every_steps=3), kill_at(4))
    with pytest.raises(gw.GradwoodError, match="torch's Adam"):
        train(shuffled, resume=tmp_path, optimizer=torch.optim.Adam)
    with pytest.raises(gw.GradwoodError, match="after 3 batches"):
        train(lambda: lambda: make_batches(4), resume=tmp_path)
    other = make_net()
    with pytest.raises(gw.GradwoodError, match=r"lacks '0\.bias'"):
        make_trainer(other).train(1, shuffled(), other, resume=tmp_path)
    assert_same_bits(other, make_net())
