import copy
import math
import random
from itertools import repeat

import numpy as np
import pytest
import torch
from nets.kit import assert_same_bits, make_batches, make_net, make_trainer, on

import gradwood as gw


def poisoned(batches, index):
    inputs, targets = batches[index]
    return [*batches[:index], (inputs * math.nan, targets), *batches[index + 1 :]]


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_nan_loss_raises_with_weights_and_buffers_from_before_the_window(precision):
    net, seen = make_net(noisy=True), []
    keep = on("step_begin", lambda _: seen.append(copy.deepcopy(net)))
    trainer = make_trainer(net, keep, gradient_accumulation_steps=2, precision=precision)
    batches = poisoned(make_batches(*[4] * 6), 3)
    with pytest.raises(gw.debug.NonFiniteError, match="loss is nan at step 3") as caught:
        trainer.train(1, lambda: batches, net)
    assert caught.value.blame.phase == "input"
    assert_same_bits(net, seen[2])
    assert all(parameter.grad is None for parameter in net.parameters())


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(()).item()])
def test_the_replay_makes_the_same_random_draws(draw):
    net, draws = make_net(), []

    def forward(inputs):
        draws.append(draw())
        return torch.log(net(inputs).abs() * (1 if draws[-1] < 0.9 else -1))

    def batch_fn():
        while True:
            draw()
            yield make_batches(4)[0]

    with pytest.raises(gw.debug.NonFiniteError, match=r"torch\.log") as caught:
        make_trainer(net, seed=3).train(1, batch_fn, forward)
    assert caught.value.blame.phase == "forward" and draws[-1] == draws[-2]


@pytest.mark.parametrize(
    "config",
    [{"max_grad_norm": 1.0}, {"gradient_accumulation_steps": 3}, {"precision": "float16"}],
)
def test_a_nan_gradient_is_blamed_on_its_forward_line(config):
    net = make_net()

    def forward(inputs):
        return (net(inputs) * 0).sqrt()

    with pytest.raises(gw.debug.NonFiniteError, match="gradient norm") as caught:
        make_trainer(net, **config).train(40, lambda: iter(make_batches(4, 4)), forward)
    blame = caught.value.blame
    assert (blame.phase, blame.lineno) == ("backward", forward.__code__.co_firstlineno + 1)
    assert_same_bits(net, make_net())


@pytest.mark.parametrize("length", [1, 2])
def test_skip_trains_as_if_the_window_were_not_there(length):
    batches, nets = make_batches(*[4] * 6), [make_net(noisy=True) for _ in "ab"]
    for net in nets:
        net[2].p = 0
    skipping = make_trainer(nets[0], on_nonfinite="skip", gradient_accumulation_steps=length)
    with pytest.warns(UserWarning, match="at step 2.*skipped"):
        result = skipping.train(1, lambda: poisoned(batches, 2), nets[0])
    clean = make_trainer(nets[1], gradient_accumulation_steps=length)
    clean.train(1, lambda: batches[:2] + batches[2 + length :], nets[1])
    assert_same_bits(*nets)
    assert math.isfinite(result.final_loss)
    assert (skipping.metrics.steps, skipping.skipped_updates) == (6, 1)


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("stream", [False, True])
def test_training_by_steps_ends_if_every_update_is_skipped(stream, monkeypatch):
    monkeypatch.setattr("gradwood.loop.runner._MAX_SKIPS", 5)
    net, [good], [bad] = make_net(), make_batches(4), poisoned(make_batches(4), 0)
    trainer = make_trainer(net, on_nonfinite="skip")

    trainer.train(None, lambda: [bad] * 4 + [good], net, max_steps=3)
    assert trainer.skipped_updates == 12
    with pytest.raises(gw.GradwoodError, match="5 updates in a row were skipped"):
        trainer.train(None, lambda: repeat(bad) if stream else [bad] * 2, net, max_steps=3)
    assert trainer.skipped_updates == 17


def test_finite_gradients_whose_squares_overflow_are_clipped():
    weight = torch.zeros(4, requires_grad=True)
    trainer = gw.Trainer([weight], gw.optim.SGD([weight], lr=1), gw.TrainConfig(max_grad_norm=1))
    trainer.set_loss(lambda outputs, targets: (outputs * targets).sum())
    trainer.train_step((None, torch.full((4,), 1e25)), lambda _: weight)
    assert weight.tolist() == pytest.approx([-0.5] * 4)


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_traced_run_is_the_same_run_and_raises_no_alarm(precision):
    def trained():
        net = make_net(noisy=True)
        make_trainer(net, precision=precision).train(2, lambda: make_batches(*[4] * 5), net)
        return net

    with gw.debug.trace() as trace:
        traced = trained()
    assert trace.blame is None
    assert_same_bits(traced, trained())


def test_a_trace_sees_our_optimizer_overflow():
    net = make_net()
    optimizer = gw.optim.SGD(net.named_parameters(), lr=1e38)
    with gw.debug.trace() as trace:
        (net(torch.ones(4)) * 1e9).sum().backward()
        optimizer.step()
    assert trace.blame.phase == "optimizer"


@pytest.mark.parametrize("on_nonfinite", ["raise", "skip"])
def test_weights_that_an_update_spoiled_are_not_called_good(on_nonfinite):
    net = make_net()
    optimizer = torch.optim.Adam(net.parameters(), eps=0)
    trainer = make_trainer(net, optimizer=optimizer, on_nonfinite=on_nonfinite)
    batches = [(torch.zeros(2, 4), torch.ones(2, 1))] * 3
    with pytest.raises(gw.debug.NonFiniteError, match=r"step 1\. The weights were not finite"):
        trainer.train(1, lambda: batches, net)


def test_an_overflow_to_minus_infinity_is_not_taken_for_a_mask():
    weight = torch.full((2,), -3e38, requires_grad=True)
    trainer = gw.Trainer([weight], gw.optim.SGD([weight], lr=3e38))
    trainer.set_loss(lambda outputs, _: outputs.mean() / 2)
    with pytest.raises(gw.debug.NonFiniteError, match="weights were not finite"):
        trainer.train(2, lambda: [(None, [0])], lambda _: weight[:1])


@pytest.mark.parametrize("saves", [False, True])
def test_weights_spoiled_where_no_loss_looks_are_neither_returned_nor_saved(saves, tmp_path):
    table = torch.nn.Embedding(4, 1)
    optimizer = torch.optim.Adam(table.parameters())
    drop_eps = on("epoch_begin", lambda c: optimizer.param_groups[0].update(eps=1 - c.epoch))
    callbacks = [drop_eps, gw.loop.Checkpoint(tmp_path)] if saves else [drop_eps]
    trainer = make_trainer(table, *callbacks, optimizer=optimizer)
    with pytest.raises(gw.debug.NonFiniteError, match="before step 1 left NaN or Inf"):
        trainer.train(2, lambda: [(torch.tensor([0]), torch.ones(1, 1))], table)
    if saves:
        trainer.load(tmp_path / "last.ckpt")
        assert table.weight.isfinite().all()


def test_weights_that_begin_with_a_mask_or_a_placeholder_are_no_fault(tmp_path):
    table = torch.nn.Embedding.from_pretrained(torch.tensor([[0], [-math.inf], [math.nan]]), False)
    trainer = make_trainer(table, gw.loop.Checkpoint(tmp_path), on_nonfinite="skip")
    batches = [(torch.tensor([0]), torch.full((1, 1), target)) for target in (1.0, math.nan)]
    with pytest.warns(UserWarning, match="skipped"):
        assert trainer.train(2, lambda: batches, table).final_epoch == 2
    trainer.optimizer.param_groups[0]["weight_decay"] = 0.1  # which turns the mask into NaN
    with pytest.raises(gw.debug.NonFiniteError, match="left NaN or Inf"):
        trainer.train(1, lambda: batches[:1], table)


@pytest.mark.parametrize(("later", "cause"), [([1.0], type(None)), ([], StopIteration)])
def test_a_replay_that_differs_or_raises_does_not_hide_the_fault(later, cause):
    net, factors = make_net(), iter([math.nan, *later])
    with pytest.raises(gw.debug.NonFiniteError, match=r"loss is nan.*did not repeat") as caught:
        make_trainer(net).train_step(make_batches(4)[0], lambda x: net(x) * next(factors))
    assert caught.value.blame is None and isinstance(caught.value.__cause__, cause)


def test_inputs_whose_graph_is_used_up_are_still_blamed():
    net = make_net()
    inputs = torch.full((2, 4), -1.0, requires_grad=True).sqrt()
    with pytest.raises(gw.debug.NonFiniteError) as caught:
        make_trainer(net).train_step((inputs, torch.ones(2, 1)))
    assert caught.value.blame.phase == "input"


@pytest.mark.parametrize("part", ["inputs", "targets"])
def test_bad_data_is_named_with_its_place_in_the_batch(part):
    net, (batch,) = make_net(), make_batches(4)
    getattr(gw.Batch(*batch), part)[2, 0] = math.nan
    with pytest.raises(gw.debug.NonFiniteError, match=rf"{part} hold NaN, first at \[2, 0\]"):
        make_trainer(net).train(1, lambda: [batch])


def test_a_step_that_spoils_its_own_batch_does_not_just_blame_the_data():
    net = make_net()
    with pytest.raises(gw.debug.NonFiniteError, match="changes its batch in place"):
        make_trainer(net).train(1, lambda: make_batches(4), lambda x: net(x.sub_(9).log_()))


def test_a_spoiled_parameter_is_named():
    net = make_net()
    net[2].bias.data.fill_(math.nan)
    with pytest.raises(gw.debug.NonFiniteError, match=r"such as '2\.bias'"):
        make_trainer(net).train(1, lambda: make_batches(4))


def guarded(ending):
    def loss(outputs, _):
        if not outputs.isfinite().all():
            raise ending
        return outputs.mean()

    return loss


@pytest.mark.parametrize("call", ["train_step", "evaluate", "predict"])
@pytest.mark.parametrize(
    "loss",
    [
        lambda outputs, y: torch.nn.functional.binary_cross_entropy(outputs, y.sigmoid()),
        # torch.compile turns validation off for the whole process, so it is asked for here.
        lambda outputs, y: -torch.distributions.Normal(outputs, 1, True).log_prob(y).mean(),
        lambda outputs, y: torch.linalg.cholesky(outputs @ outputs.T).sum(),
        lambda outputs, y: y[int(outputs[0])],
        guarded(AssertionError),
        guarded(SystemExit),
    ],
)
def test_an_error_that_a_nan_causes_gets_its_line(loss, call, caplog):
    trainer, (batch,) = make_trainer(net := make_net()), make_batches(4)
    trainer.set_loss(lambda outputs, _: outputs)
    argument = {"train_step": batch, "evaluate": [batch], "predict": batch[0]}[call]
    with pytest.raises((AssertionError, RuntimeError, SystemExit, ValueError)) as caught:
        getattr(trainer, call)(argument, lambda x: loss((net(x) - 9).sqrt(), batch[1]))
    assert caught.value.blame.operation == "aten.sqrt"
    assert "NaN was born in aten.sqrt" in getattr(caught.value, "__notes__", [caplog.text])[0]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_anomaly_modes_error_gets_its_line():
    trainer = make_trainer(net := make_net())
    with (
        pytest.raises(RuntimeError, match="returned nan") as caught,
        torch.autograd.detect_anomaly(),
    ):
        trainer.train_step(make_batches(4)[0], lambda x: (net(x) * 0).sqrt())
    assert "aten.sqrt" in caught.value.blame.operation


def test_an_unrelated_error_gets_no_blame_and_costs_only_its_own_batch():
    def failing(inputs):
        net(inputs).masked_fill(inputs[:, :1] > 0, -math.inf).softmax(0)
        raise RuntimeError("The server has gone.")

    net, expected, batches = make_net(), make_net(), make_batches(4, 4)
    trainer = make_trainer(net, gradient_accumulation_steps=2)
    trainer.train_step(batches[0])
    with pytest.raises(RuntimeError) as caught:
        trainer.train_step(batches[1], failing)
    trainer.train_step(batches[1])
    make_trainer(expected, gradient_accumulation_steps=2).train(1, lambda: batches)
    assert not vars(caught.value)
    assert_same_bits(net, expected)


def test_a_nan_in_validation_gets_one_warning_with_its_blame():
    trainer, held_out = make_trainer(make_net()), poisoned(make_batches(4, 4), 1)
    with pytest.warns(UserWarning, match="(?s)validation.*inputs hold NaN.*aten.addmm") as caught:
        trainer.train(2, lambda: make_batches(4), val_fn=lambda: held_out)
    assert len(caught) == 1 and all(map(math.isnan, trainer.metrics.val_losses))
