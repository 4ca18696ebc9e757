"""What a scheduler counts, against the loop that its user would write."""

import math
from functools import partial

import pytest
import torch
from nets.kit import assert_same_bits, make_batches, make_net, make_trainer, on
from torch.nn.functional import mse_loss
from torch.optim import lr_scheduler as lr

from gradwood import loop

EPOCHS, UPDATES = 3, 7
TOTAL = EPOCHS * UPDATES


def warm_then_fall(current_step, *, warm, total):
    return current_step / warm if current_step < warm else max(0, (total - current_step) / total)


def sequence(optimizer, first, second):
    parts = lr.LinearLR(optimizer, 0.1, total_iters=first), lr.CosineAnnealingLR(optimizer, second)
    return lr.SequentialLR(optimizer, parts, [first])


BY_UPDATE = {
    "one cycle": lambda o: lr.OneCycleLR(o, 0.1, total_steps=TOTAL),
    "longer cycle": lambda o: lr.OneCycleLR(o, 0.1, total_steps=40),
    "cyclic": lambda o: lr.CyclicLR(o, 0.01, 0.1, step_size_up=4),
    "chained": lambda o: lr.ChainedScheduler(
        [lr.CyclicLR(o, 0.01, 0.1, 2), lr.ExponentialLR(o, 0.9)]
    ),
    "nested": lambda o: lr.SequentialLR(o, [lr.ConstantLR(o), lr.CyclicLR(o, 0.01, 0.1, 2)], [2]),
    "sequence": lambda o: sequence(o, 4, TOTAL - 4),
    "warm-up": lambda o: lr.LambdaLR(o, partial(warm_then_fall, warm=2, total=TOTAL)),
    "no warm-up": lambda o: lr.LambdaLR(o, partial(warm_then_fall, warm=0, total=100)),
    "from zero": lambda o: lr.LambdaLR(o, lambda n: min(n / 2, 1)),
    "long rise": lambda o: lr.LambdaLR(o, lambda n: min((n + 1) / 9, 1)),
    "to zero": lambda o: lr.LambdaLR(o, lambda epoch: 1 + math.cos(math.pi * epoch / TOTAL)),
    "cosine": lambda o: lr.CosineAnnealingLR(o, TOTAL),
    "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, UPDATES),
    "polynomial": lambda o: lr.PolynomialLR(o, TOTAL - 1),
    "linear rise": lambda o: lr.LinearLR(o, 0.1, total_iters=10),
    "thousands": lambda o: lr.CosineAnnealingLR(o, 5000),
}
BY_EPOCH = {
    "step": lambda o: lr.StepLR(o, 2),
    "late step": lambda o: lr.MultiStepLR(o, [1, 30, 60]),
    "exponential": lambda o: lr.ExponentialLR(o, 0.9),
    "cosine": lambda o: lr.CosineAnnealingLR(o, EPOCHS),
    "cosine of a longer run": lambda o: lr.CosineAnnealingLR(o, 10),
    "default linear": lr.LinearLR,
    "sequence": lambda o: sequence(o, 1, EPOCHS - 1),
    "one cycle": lambda o: lr.OneCycleLR(o, 0.1, total_steps=EPOCHS),
    "decay": lambda o: lr.LambdaLR(o, lambda step: 0.5**step),
    "fall": lambda o: lr.LambdaLR(o, lambda step: 1 - step / EPOCHS),
    "warm-up": lambda o: lr.LambdaLR(o, lambda epoch: min((epoch + 1) / 10, 1)),
    "list": lambda o: lr.LambdaLR(o, lambda n: [1, 0.5, 0.2, 0.1][n]),
}


def by_hand(make, per):
    optimizer = torch.optim.SGD(make_net().parameters(), 0.1)
    scheduler, rates = make(optimizer), []
    for update in range(1, TOTAL + 1):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if per == "step" or update % UPDATES == 0:
            scheduler.step()
    return rates


def trained(make, *callbacks, per=None, window=1, form=list, resume=None):
    """Return the net, and the rate of each update. An epoch's last window is short."""
    net, rates, batches = make_net(), [], make_batches(*[2] * ((UPDATES - 1) * window + 1))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    callbacks = (*callbacks, loop.Schedule(make(optimizer), per))
    trainer = make_trainer(net, *callbacks, optimizer=optimizer, gradient_accumulation_steps=window)
    trainer.set_loss(lambda outputs, targets: mse_loss(outputs, targets) / 10)
    trainer.train(EPOCHS, lambda: form(batches), resume=resume)
    return net, rates


@pytest.mark.parametrize("name", BY_UPDATE)
def test_a_scheduler_of_updates_is_stepped_at_each(name):
    assert trained(BY_UPDATE[name], window=2)[1] == by_hand(BY_UPDATE[name], "step")


@pytest.mark.parametrize("name", BY_EPOCH)
def test_a_scheduler_of_epochs_is_stepped_at_each(name):
    assert trained(BY_EPOCH[name])[1] == by_hand(BY_EPOCH[name], "epoch")


@pytest.mark.parametrize("name", ["one cycle", "warm-up", "no warm-up"])
def test_a_stream_has_no_length_to_judge_by(name):
    assert trained(BY_UPDATE[name], window=2, form=iter)[1] == by_hand(BY_UPDATE[name], "step")


@pytest.mark.parametrize("name", ["cosine", "polynomial", "restarts", "sequence"])
def test_a_streams_first_epoch_gives_its_length(tmp_path, name):
    stop = on("step_end", lambda c: loop.CallbackAction.STOP if c.global_step == 4 else None)
    rates = trained(BY_UPDATE[name], loop.Checkpoint(tmp_path), stop, window=2, form=iter)[1]
    rates += trained(BY_UPDATE[name], window=2, form=iter, resume=tmp_path)[1]
    assert rates[UPDATES:] == by_hand(BY_UPDATE[name], "step")[UPDATES:]
    assert trained(BY_EPOCH["cosine"], form=iter)[1] == by_hand(BY_EPOCH["cosine"], "epoch")


@pytest.mark.parametrize(
    ("make", "per"), [(BY_UPDATE["warm-up"], "epoch"), (BY_EPOCH["step"], "step")]
)
def test_an_explicit_choice_wins(make, per):
    assert trained(make, per=per)[1] == by_hand(make, per)


def test_a_warm_up_in_epochs_spends_none_at_rate_zero():
    _, rates = trained(lambda o: lr.LambdaLR(o, lambda epoch: epoch / 4))
    assert rates[::UPDATES] == pytest.approx([0.025, 0.025, 0.05])


@pytest.mark.parametrize(
    "make", [*map(BY_UPDATE.get, ["one cycle", "sequence", "warm-up"]), lr.LinearLR]
)
def test_resuming_inside_a_window(tmp_path, make):
    stop = on("step_end", lambda c: loop.CallbackAction.STOP if c.global_step == 15 else None)
    _, before = trained(make, loop.Checkpoint(tmp_path, every_epochs=9), stop, window=2)
    net, after = trained(make, window=2, resume=tmp_path)
    expected, rates = trained(make, window=2)
    assert before + after == rates
    assert_same_bits(net, expected)
