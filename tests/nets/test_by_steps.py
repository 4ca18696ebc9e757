"""max_steps and validate_every, the hooks around an update, and EMA."""

import io
from itertools import islice

import pytest
import torch
from nets.kit import assert_same_bits, make_batches, make_net, make_trainer, on
from torch.nn.functional import mse_loss
from torch.optim import swa_utils
from torch.utils.data import DataLoader, TensorDataset

import gradwood as gw

STOP = gw.loop.CallbackAction.STOP
HELD_OUT = make_batches(8)


class Killed(Exception):
    pass


def kill_at(step):
    def hook(context):
        if context.global_step == step:
            raise Killed

    return on("step_begin", hook)


def stream():
    while True:
        x = torch.randn(4, 4)
        yield x, x.sum(1, keepdim=True)


def loader():
    return DataLoader(TensorDataset(*make_batches(20)[0]), 4, shuffle=True)


def test_an_endless_stream_gives_the_losses_of_a_hand_written_loop():
    net, expected = make_net(), make_net()
    trainer = make_trainer(net, seed=0, gradient_accumulation_steps=2)
    result = trainer.train(None, stream(), val_fn=HELD_OUT, max_steps=7, validate_every=3)

    torch.manual_seed(0)
    optimizer = torch.optim.SGD(expected.parameters(), 0.1, 0.9)
    losses, val_losses = [], []
    for step, (x, y) in enumerate(islice(stream(), 14), 1):
        losses.append(mse_loss(expected(x), y))
        (losses[-1] / 2).backward()
        if step % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
        if step in (6, 12, 14):
            val_losses.append(mse_loss(expected(HELD_OUT[0][0]), HELD_OUT[0][1]).item())
    means = [part.mean().item() for part in torch.stack(losses).split(6)]
    assert trainer.metrics.losses == pytest.approx(means, rel=1e-4)
    assert trainer.metrics.val_losses == pytest.approx(val_losses, rel=1e-4)
    assert (result.final_loss, result.stopped_early) == (trainer.metrics.losses[-1], False)


@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize(
    ("epochs", "limits", "expected"),
    [
        (3, {"validate_every": 4}, [4, 8, 12, 15]),
        (3, {"validate_every": 5}, [5, 10, 15]),
        (3, {"max_steps": 7}, [5, 7]),
        (None, {"max_steps": 10}, [5, 10]),
        (None, {"max_steps": 13, "validate_every": 12}, [12, 13]),
        (1, {"max_steps": 99, "validate_every": 2}, [2, 4, 5]),
        (None, {"max_steps": 0}, []),
    ],
)
def test_when_it_validates(epochs, limits, expected, sized):
    seen, lines = [], io.StringIO()
    note = on("validation", lambda context: seen.append(context.updates))
    trainer = make_trainer(make_net(), note, gw.loop.Progress(1000, stream=lines))
    trainer.train(epochs, loader if sized else lambda: iter(loader()), val_fn=HELD_OUT, **limits)
    assert seen == expected
    assert lines.getvalue().count("val_loss") == len(trainer.metrics.losses) == len(expected)


def test_a_stream_stops_early_keeps_its_best_and_stays_stopped(tmp_path):
    def trained(**keywords):
        rates = gw.loop.Schedule(lambda update: 0.02 if update < 10 else 3.0)
        callbacks = rates, gw.loop.EarlyStopping(2, restore_best=True), gw.loop.Checkpoint(tmp_path)
        trainer = make_trainer(make_net(), *callbacks, seed=0, max_grad_norm=1)
        result = trainer.train(
            None, stream, val_fn=HELD_OUT, max_steps=999, validate_every=5, **keywords
        )
        assert result.stopped_early and trainer.metrics.steps == 20
        assert trainer.evaluate(HELD_OUT) == trainer.metrics.best_val_loss
        return trainer

    trained()
    loaded = make_trainer(make_net())
    loaded.load(tmp_path / "best.ckpt")
    assert loaded.evaluate(HELD_OUT) == trained(resume=tmp_path).metrics.val_losses[1]


@pytest.mark.parametrize("source", [stream, loader])
@pytest.mark.parametrize("step", [3, 5, 8, 10])
def test_a_killed_run_resumes_to_the_same_bits(source, step, tmp_path):
    def trained(*callbacks, **keywords):
        net = make_net(noisy=True)
        trainer = make_trainer(net, gw.loop.EMA(0.8), seed=0, gradient_accumulation_steps=2)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(trainer.optimizer, 7)
        for callback in gw.loop.Schedule(cosine), *callbacks:
            trainer.add_callback(callback)
        trainer.train(None, source, val_fn=loader, max_steps=7, validate_every=2, **keywords)
        assert trainer.lr == pytest.approx(0)
        return net, trainer.metrics

    with pytest.raises(Killed):
        trained(gw.loop.Checkpoint(tmp_path, every_steps=1), kill_at(step))
    resumed, unbroken = trained(resume=tmp_path), trained()
    assert_same_bits(resumed[0], unbroken[0])
    assert resumed[1] == unbroken[1]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "max_epochs, max_steps or both"),
        ({"max_steps": 2.5}, "whole number"),
        ({"max_steps": 2, "validate_every": 0}, "at least 1"),
        ({"max_steps": 2}, "never be reached"),
    ],
)
def test_bad_limits_are_explained(keywords, message):
    with pytest.raises(gw.GradwoodError, match=message):
        make_trainer(make_net()).train(None, [], **keywords)


def test_hooks_come_in_order_and_see_the_batch_the_norm_and_the_scale():
    net, batches, seen = make_net(), make_batches(4, 4), []

    def note(event):
        return on(event, lambda context: seen.append((event, context)))

    def measure(context):
        norm = torch.nn.utils.get_total_norm([p.grad for p in net.parameters()]).item()
        assert context.grad_norm == pytest.approx(norm) and norm > 0.01

    events = ["step_begin", "update_begin", "update_end", "step_end", "validation_begin"]
    trainer = make_trainer(net, *map(note, events), on("update_begin", measure), max_grad_norm=0.01)
    trainer.train(1, batches, val_fn=batches)
    assert [event for event, _ in seen] == [*events[:4], *events]
    assert seen[4][1].batch.inputs is batches[1][0] and seen[4][1].loss_scale is None

    seen.clear()
    make_trainer(net, note("step_end"), precision="float16").train(1, batches[:1])
    assert seen[0][1].loss_scale in (2**15, 2**16)


def test_a_gradient_that_a_callback_repairs_raises_no_alarm():
    def repair(_):
        for parameter in net.parameters():
            parameter.grad.nan_to_num_(0, 0, 0)

    net = make_net()
    trainer = make_trainer(net, on("update_begin", repair), max_grad_norm=1)
    trainer.train(2, make_batches(4), lambda x: net(x) + (net[2].bias * 0).sqrt())
    assert trainer.health.updates == 2 and trainer.health.unmoved == ["2.bias"]


def test_a_stop_before_an_update_takes_effect_after_the_step():
    trainer = make_trainer(make_net(), on("update_begin", lambda _: STOP))
    assert trainer.train(2, make_batches(4, 4)).stopped_early
    assert trainer.metrics.steps == trainer.health.updates == 1


def test_a_misspelt_hook_is_an_error():
    with pytest.raises(gw.GradwoodError, match="Did you mean 'on_epoch_end'"):
        make_trainer(make_net(), on("epoch_ends", lambda _: None))


def test_ema_validates_saves_and_ends_on_pytorchs_average(tmp_path):
    net, plain, batches = make_net(), make_net(), make_batches(4, 4, 4)
    average = swa_utils.AveragedModel(plain, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.7))
    make_trainer(plain, on("step_end", lambda _: average.update_parameters(plain))).train(
        3, batches
    )
    trainer = make_trainer(net, gw.loop.EMA(0.7), gw.loop.Checkpoint(tmp_path))
    trainer.train(3, batches, val_fn=HELD_OUT)
    assert_same_bits(net, average.module)
    assert trainer.metrics.val_losses[-1] == trainer.evaluate(HELD_OUT)
    make_trainer(loaded := make_net()).load(tmp_path)
    assert_same_bits(loaded, net)


def test_ema_loses_nothing_to_half_precision_and_copies_no_frozen_weight():
    net, seen = make_net().bfloat16(), []
    net[0].requires_grad_(False)
    note = on("update_end", lambda _: seen.append(net[2].weight.detach().double()))
    batches = [(x.bfloat16(), y.bfloat16()) for x, y in make_batches(4, 4, 4)]
    make_trainer(net, note, ema := gw.loop.EMA(0.999)).train(20, batches)
    expected = seen[0]
    for weight in seen[1:]:
        expected = 0.999 * expected + 0.001 * weight
    torch.testing.assert_close(net[2].weight.double(), expected, rtol=2**-8, atol=0)
    assert list(ema.state_dict()["weights"]) == ["2.weight", "2.bias"]


def test_ema_takes_a_model_that_cannot_be_copied():
    make_trainer(
        net := torch.nn.LazyLinear(1), gw.loop.EMA(0.5), optimizer=torch.optim.SGD(net.parameters())
    ).train(2, HELD_OUT)
    assert net.weight.shape == (1, 4)


@pytest.mark.parametrize("order", [1, -1])
def test_restore_best_restores_the_best_average(order):
    ruin = gw.loop.Schedule(lambda epoch: 0.05 if epoch < 2 else 2.0)
    callbacks = [gw.loop.EMA(0.5), gw.loop.EarlyStopping(9, restore_best=True)][::order]
    trainer = make_trainer(make_net(), ruin, *callbacks, max_grad_norm=1)
    trainer.train(4, make_batches(4, 4), val_fn=HELD_OUT)
    assert (
        trainer.evaluate(HELD_OUT)
        == min(trainer.metrics.val_losses)
        != trainer.metrics.val_losses[-1]
    )
