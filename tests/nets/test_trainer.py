import copy
import weakref

import numpy as np
import pytest
import torch
from nets.kit import assert_same_bits, make_batches, make_net, make_trainer, on
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, TensorDataset

import gradwood as gw
from gradwood import loop


def merged(batches):
    return tuple(torch.cat(parts) for parts in zip(*batches, strict=True))


def by_hand(net, optimizer, batches, max_norm):
    loss_sum = 0.0
    for inputs, targets in batches:
        optimizer.zero_grad()
        loss = mse_loss(net(inputs), targets)
        loss.backward()
        if max_norm is not None:
            nn.utils.clip_grad_norm_(net.parameters(), max_norm)
        optimizer.step()
        loss_sum += loss.item() * len(targets)
    return loss_sum / sum(len(targets) for _, targets in batches)


@pytest.mark.parametrize("seed", range(24))
def test_a_window_is_one_large_batch_of_a_hand_written_loop(seed):
    rng = np.random.default_rng(seed)
    batches = make_batches(*rng.integers(1, 9, rng.integers(1, 8)).tolist())
    batches = [(inputs.double(), targets.double()) for inputs, targets in batches]
    length, max_norm = seed % 4, [None, 0.1, 50.0][seed % 3]
    net, expected = make_net().double(), make_net().double()
    trainer = make_trainer(net, gradient_accumulation_steps=length, max_grad_norm=max_norm)
    streams = seed % 5 < 2
    result = trainer.train(3, lambda: iter(batches) if streams else batches, net)

    length = max(length, 1)
    large = [merged(batches[start : start + length]) for start in range(0, len(batches), length)]
    oracle = torch.optim.SGD(expected.parameters(), lr=0.1, momentum=0.9)
    losses = [by_hand(expected, oracle, large, max_norm) for _ in range(3)]
    torch.testing.assert_close(net.state_dict(), expected.state_dict())
    assert trainer.metrics.losses == pytest.approx(losses)
    assert (result.final_loss, result.best_loss) == pytest.approx((losses[-1], min(losses)))
    assert (trainer.metrics.steps, result.final_epoch) == (3 * len(batches), 3)


def test_with_a_torch_optimizer_the_bits_are_the_hand_written_loops():
    batches, expected = make_batches(5, 3, 6), make_net(noisy=True)
    oracle = torch.optim.AdamW(expected.parameters())
    for _ in range(3):
        by_hand(expected, oracle, batches, None)
    net = make_net(noisy=True)
    make_trainer(net, optimizer=torch.optim.AdamW(net.parameters())).train(3, lambda: batches, net)
    assert_same_bits(net, expected)


def test_size_weights_by_scored_tokens_and_a_batch_may_have_none():
    tokens = torch.arange(12).view(3, 4) % 5
    targets = torch.tensor([[1, 2, 3, 4], [-100] * 4, [0, -100, -100, -100]])
    net = nn.Embedding(5, 5, sparse=True)
    expected = net.weight.detach().clone().requires_grad_()
    trainer = make_trainer(net, gradient_accumulation_steps=3, max_grad_norm=0.05)
    trainer.set_loss(cross_entropy)
    batches = [gw.Batch(x, y, (y >= 0).sum()) for x, y in zip(tokens, targets, strict=True)]
    result = trainer.train(1, lambda: batches, net)

    loss = cross_entropy(expected[tokens.flatten()], targets.flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(expected, 0.05)
    torch.testing.assert_close(net.weight, expected - 0.1 * expected.grad)
    assert result.final_loss == pytest.approx(loss.item())


def test_lbfgs_gets_its_closure():
    batches, net, expected = make_batches(5, 3), make_net().double(), make_net().double()
    batches = [(inputs.double(), targets.double()) for inputs, targets in batches]
    optimizer = torch.optim.LBFGS(net.parameters(), max_iter=4)
    trainer = make_trainer(
        net, optimizer=optimizer, max_grad_norm=None, gradient_accumulation_steps=2
    )
    trainer.train(1, lambda: batches, net)
    oracle, (inputs, targets) = (
        torch.optim.LBFGS(expected.parameters(), max_iter=4),
        merged(batches),
    )

    def closure():
        oracle.zero_grad()
        (loss := mse_loss(expected(inputs), targets)).backward()
        return loss

    oracle.step(closure)
    torch.testing.assert_close(net.state_dict(), expected.state_dict())


@pytest.mark.parametrize("container", [lambda w: [w], lambda w: {"w": w}, lambda w: iter([w])])
def test_plain_tensors_and_nested_inputs(container):
    weight = torch.zeros(2, requires_grad=True)
    config = gw.TrainConfig(max_grad_norm=None, device="cpu")
    trainer = gw.Trainer(container(weight), gw.optim.SGD([weight], lr=0.1), config)
    trainer.set_loss(lambda outputs, targets: mse_loss(outputs, targets["y"]))
    batch = gw.Batch({"x": (torch.ones(2), "text")}, {"note": "abc", "y": torch.ones(2)})
    assert trainer.train_step(batch, lambda inputs: weight * inputs["x"][0]) == 1.0
    assert weight.tolist() == pytest.approx([0.1, 0.1])
    assert (batch.size, trainer.metrics.steps, trainer.params[0] is weight) == (2, 1, True)


def test_batches_are_streamed():
    net, alive, lengths = make_net(), [], set()

    def batch_fn():
        for _ in range(8):
            assert sum(reference() is not None for reference in alive) <= 2
            inputs = torch.ones(2, 4)
            alive.append(weakref.ref(inputs))
            yield inputs, torch.ones(2, 1)

    listener = on("step_end", lambda context: lengths.add(context.steps_per_epoch))
    make_trainer(net, listener, gradient_accumulation_steps=2).train(2, batch_fn, net)
    assert (len(alive), lengths) == (16, {None})


def test_history_adds_up_over_calls_but_the_best_loss_is_this_calls():
    net, batches = make_net(), make_batches(4, 4)
    trainer = make_trainer(net)
    assert trainer.train(2, list, net, val_fn=list).final_loss == 0.0
    trainer.set_lr(0.01)
    result = trainer.train(1, lambda: batches, net)
    assert result.final_epoch == 3 and result.best_loss == result.final_loss > 0
    assert trainer.metrics.learning_rates == [0.1, 0.1, 0.01] and not trainer.metrics.val_losses


def test_validation_metrics_and_predictions_cover_all_examples():
    net, batches = make_net(noisy=True), make_batches(9, 2)
    inputs, targets = merged(batches)
    trainer = make_trainer(net)
    trainer.add_metric("rmse")
    trainer.add_metric("rows", lambda outputs, _: len(outputs), maximize=True)
    trainer.train(1, lambda: batches, net, val_fn=lambda: batches)
    outputs = copy.deepcopy(net).eval()(inputs).detach()
    loss = mse_loss(outputs, targets).item()
    assert [*trainer.metrics.val_losses, trainer.evaluate(batches)] == pytest.approx([loss] * 2)
    assert trainer.metrics.metrics == {"rmse": [pytest.approx(loss**0.5)], "rows": [11]}
    for source in (inputs, DataLoader(TensorDataset(inputs), 4), iter(batches)):
        torch.testing.assert_close(trainer.predict(source), outputs)
    assert net.training and not trainer.predict(inputs).requires_grad


def test_each_module_gets_its_own_mode_back():
    net, batches, modes = make_net(noisy=True), make_batches(4), []
    net[1].eval()
    net.register_forward_hook(lambda *_: modes.append((net[1].training, net[2].training)))
    trainer = make_trainer(net)
    trainer.train(2, lambda: batches, net, val_fn=lambda: batches)
    assert modes == [(False, True), (False, False)] * 2
    net.eval()
    trainer.train_step(batches[0])
    assert modes[-1] == (True, True)


def test_restore_best_brings_back_weights_and_buffers():
    net, batches, seen = make_net(noisy=True), make_batches(6, 6), []
    keep = on("epoch_end", lambda _: seen.append(copy.deepcopy(net)))
    trainer = make_trainer(net, keep, loop.EarlyStopping(2, monitor="score", restore_best=True))
    scores = iter([1, 3, 2, 2])
    trainer.add_metric("score", lambda *_: next(scores), maximize=True)
    assert trainer.train(9, lambda: batches, net, val_fn=lambda: batches).final_epoch == 4
    assert_same_bits(net, seen[1])


def test_the_seed_decides_the_run():
    def trained(seed):
        net = make_net(noisy=True)
        trainer = make_trainer(net, seed=seed)
        torch.seed()
        return trainer.train(2, lambda: make_batches(8, 8), net).final_loss

    assert trained(1) == trained(1) != trained(2)


def test_bfloat16_runs_the_forward_pass_in_it():
    net, types = make_net(), set()
    net.register_forward_hook(lambda _, __, outputs: types.add(outputs.dtype))
    trainer = make_trainer(net, precision="bfloat16")
    trainer.train(5, lambda: make_batches(16), net, val_fn=lambda: make_batches(4))
    assert types == {torch.bfloat16} and net[0].weight.dtype == torch.float32
    assert trainer.metrics.losses[-1] < trainer.metrics.losses[0]


@pytest.mark.parametrize("kind", ["function", "scheduler"])
def test_float16_unscales_then_clips_and_the_schedule_waits_for_real_updates(kind):
    net, batches, expected = make_net(), make_batches(*[4] * 20), make_net()
    trainer = make_trainer(net, precision="float16", gradient_accumulation_steps=2, max_grad_norm=1)
    halving = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.5)
    trainer.add_callback(
        loop.Schedule(halving if kind == "scheduler" else lambda n: 0.1 * 0.5**n, "step")
    )
    trainer.train(1, lambda: batches, net)

    oracle = torch.optim.SGD(expected.parameters(), lr=0.1, momentum=0.9)
    scaler, updates = torch.amp.GradScaler("cpu"), 0
    for start in range(0, 20, 2):
        oracle.zero_grad()
        for inputs, targets in batches[start : start + 2]:
            with torch.autocast("cpu", torch.float16):
                loss = mse_loss(expected(inputs), targets)
            scaler.scale(loss / 2).backward()
        scaler.unscale_(oracle)
        oracle.param_groups[0]["lr"] = 0.1 * 0.5**updates
        updates += nn.utils.clip_grad_norm_(expected.parameters(), 1.0).isfinite().item()
        scaler.step(oracle)
        scaler.update()
    assert 0 < updates < 10 and not trainer.skipped_updates
    torch.testing.assert_close(net.state_dict(), expected.state_dict())


def test_schedulers_by_epoch_and_by_score():
    net, batches, schedulers = make_net(), make_batches(4, 4), torch.optim.lr_scheduler
    trainer = make_trainer(net)
    trainer.add_callback(loop.Schedule(schedulers.StepLR(trainer.optimizer, 2, 0.5)))
    trainer.train(4, lambda: batches, net)
    assert trainer.metrics.learning_rates == [0.1, 0.1, 0.05, 0.05]
    trainer = make_trainer(net)
    plateau = schedulers.ReduceLROnPlateau(trainer.optimizer, factor=0.5, patience=0)
    trainer.add_callback(loop.Schedule(plateau, monitor="flat"))
    trainer.add_metric("flat", lambda *_: 1, maximize=False)
    trainer.train(4, lambda: batches, net, val_fn=lambda: batches)
    assert trainer.metrics.learning_rates == [0.1, 0.1, 0.05, 0.025]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda t, net, b: t.train(1, 32, net), "Pass a DataLoader"),
        (lambda t, net, b: t.train(1, lambda: None, net), "returned a NoneType"),
        (lambda t, net, b: t.train(1, lambda: [(1, 2, 3)], net), "tuple of 3"),
        (lambda t, net, b: gw.Trainer(net, t.optimizer).train_step(b[0]), "set_loss"),
        (lambda t, net, b: t.set_loss(nn.MSELoss), "MSELoss()"),
        (lambda t, net, b: (t.set_loss(torch.sub), t.train_step(b[0])), r"shape \(4, 1\)"),
        (lambda t, net, b: t.add_callback(loop.Progress), "instance"),
        (lambda t, net, b: t.add_callback(StepLR(t.optimizer, 1)), "gw.loop.Schedule"),
        (lambda t, net, b: t.train(1, lambda: b[0]), "list of batches"),
        (lambda t, net, b: t.train(1, lambda: b, resume=True), "path of a checkpoint"),
        (lambda t, net, b: gw.TrainConfig(max_grad_norm="1"), "above 0"),
        (lambda t, net, b: gw.debug.trace(net), "takes no model"),
        (lambda t, net, b: t.set_lr(-1), "learning rate"),
        (lambda t, net, b: gw.Trainer(net, None), "optimizer"),
        (lambda t, net, b: gw.Trainer([np.ones(1)], t.optimizer), "is a ndarray"),
        (lambda t, net, b: make_trainer(net, device="abacus"), "'abacus' can't be used"),
        (lambda t, net, b: gw.TrainConfig(precision="half"), "precision"),
        (lambda t, net, b: gw.TrainConfig(max_grad_norm=0), "None for no clipping"),
        (lambda t, net, b: gw.TrainConfig(gradient_accumulation_steps=-1), "0 or more"),
        (lambda t, net, b: gw.TrainConfig(on_nonfinite="ignore"), "'skip'"),
    ],
)
def test_misuse_is_explained(misuse, message):
    net = make_net()
    with pytest.raises(gw.GradwoodError, match=message):
        misuse(make_trainer(net), net, make_batches(4))


def test_a_loss_that_teaches_nothing_gets_a_warning():
    net = make_net()
    with pytest.warns(UserWarning, match="nothing is learned"):
        make_trainer(net).train_step(make_batches(4)[0], lambda inputs: net(inputs).detach())


@pytest.mark.parametrize("role", ["batch_fn", "val_fn"])
@pytest.mark.parametrize("wrap", [lambda it: it, lambda it: (batch for batch in it)])
@pytest.mark.parametrize("source", [list, lambda batches: DataLoader(batches, batch_size=None)])
def test_a_used_up_iterator_is_an_error(role, wrap, source):
    batches = make_batches(4, 4)
    once, trainer = iter(source(batches)), make_trainer(make_net())
    functions = {"batch_fn": batches.copy, "val_fn": batches.copy, role: lambda: wrap(once)}
    with pytest.raises(gw.GradwoodError, match="used up"):
        trainer.train(3, **functions)
    assert trainer.metrics.epoch == 1


@pytest.mark.parametrize("call", ["evaluate", "predict"])
def test_a_used_up_iterator_is_not_scored_or_predicted(call):
    once, method = iter(make_batches(4)), getattr(make_trainer(make_net()), call)
    method(once)
    with pytest.raises(gw.GradwoodError, match="used up"):
        method(once)


@pytest.mark.parametrize("make", [iter, lambda batches: map(tuple, batches)])
def test_an_iterator_that_was_used_up_elsewhere_is_an_error(make):
    once = make(make_batches(4))
    with pytest.raises(gw.GradwoodError, match=r"validation.*used up"):
        make_trainer(make_net()).train(1, lambda: once, val_fn=lambda: once)
    with pytest.raises(gw.GradwoodError, match="used up"):
        make_trainer(make_net()).evaluate(once)
    for empty in iter([]), (batch for batch in ()):
        assert make_trainer(make_net()).evaluate(empty) == 0


def test_an_empty_list_skips_a_validation():
    trainer, batches = make_trainer(make_net()), make_batches(4)
    trainer.train(4, batches.copy, val_fn=lambda: [] if trainer.metrics.epoch % 2 else batches)
    assert len(trainer.metrics.val_losses) == 2
