"""The Trainer's cases, run on every worker. The oracle is a plain loop over the joined batches."""

import copy
import os
import sys
import warnings
from itertools import zip_longest
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import gradwood as gw
from gradwood.runtime import workers

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FOLDER = Path(sys.argv[1])
UNEVEN = [[5, 3, 0, 4, 2], [2, 6], []]


def gathered(value):
    return workers.current().gather(value)


def make_net(*middle, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 1)).double()


def make_shares(sizes=UNEVEN):
    generator = torch.Generator().manual_seed(1)
    inputs = [[torch.randn(n, 4, generator=generator).double() for n in local] for local in sizes]
    return [[(x, x.sum(1, keepdim=True)) for x in local] for local in inputs[:SIZE]]


def joined(batches):
    return tuple(map(torch.cat, zip(*filter(None, batches), strict=True)))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1)


def make_trainer(net, *callbacks, optimizer=None, **config):
    config = {"max_grad_norm": 1.0} | config
    trainer = gw.Trainer(net, optimizer or sgd(net.parameters()), gw.TrainConfig(**config))
    trainer.set_loss(nn.MSELoss())
    for callback in callbacks:
        trainer.add_callback(callback)
    return trainer


def on(event, hook):
    return type("Hook", (gw.loop.Callback,), {f"on_{event}": staticmethod(hook)})()


def by_hand(net, shares, window, epochs, optimizer=None, clip=1.0):
    """Train on each window's batches as one, and return the epochs' losses."""
    optimizer, losses = optimizer or sgd(net.parameters()), []
    steps = list(zip_longest(*shares))
    for _ in range(epochs):
        total = count = 0
        for start in range(0, len(steps), window):
            x, y = joined(sum(steps[start : start + window], ()))
            if not len(y):
                continue

            def closure(x=x, y=y):
                optimizer.zero_grad()
                (loss := nn.functional.mse_loss(net(x), y)).backward()
                if clip:
                    nn.utils.clip_grad_norm_(net.parameters(), clip)
                return loss

            total, count = total + optimizer.step(closure).item() * len(y), count + len(y)
        losses.append(total / count)
    return losses


def assert_same(first, second, tolerance=0.0):
    torch.testing.assert_close(first, second, rtol=tolerance, atol=tolerance)


def assert_agreed(net, oracle=None):
    for state in gathered(net.state_dict()):
        assert_same(state, net.state_dict())
    if oracle is not None:
        assert_same(net.state_dict(), oracle.state_dict(), 1e-9)


def uneven_batches_give_the_joined_batches_updates():
    for window, sizes, form in [(1, UNEVEN, list), (2, UNEVEN, iter), (3, UNEVEN[::-1], list)]:
        shares, net, oracle = make_shares(sizes), make_net(seed=RANK), make_net()
        trainer = make_trainer(net, gradient_accumulation_steps=window)
        trainer.train(2, lambda: form(shares[RANK]), net)  # noqa: B023
        assert trainer.metrics.losses == pytest.approx(by_hand(oracle, shares, window, 2))
        assert trainer.metrics.steps == 2 * max(map(len, shares))
        assert_agreed(net, oracle)


def no_batches_anywhere():
    net = make_net()
    assert make_trainer(net).train(2, list, net, val_fn=list).final_loss == 0
    assert_agreed(net, make_net())


def gradients_are_exchanged_once_a_window():
    calls, usual = [], DistributedDataParallel.__init__

    def counting(wrapper, *arguments, **keywords):
        usual(wrapper, *arguments, **keywords)
        wrapper.register_comm_hook(
            None, lambda _, bucket: calls.append(1) or allreduce_hook(_, bucket)
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DistributedDataParallel, "__init__", counting)
        for wrap in (lambda net: net, DistributedDataParallel):
            net, local = wrap(make_net()), make_shares([[2] * 10, [2] * 5, [2]])[RANK]
            make_trainer(net, gradient_accumulation_steps=4).train(2, local.copy, net)
            assert len(calls) == 2 * 3
            calls.clear()


def a_wrapper_of_the_users_leaves_no_prefix():
    for options in ({}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}):
        shares, net, oracle = make_shares(), make_net(), make_net()
        wrapper = DistributedDataParallel(net, **options)
        saver = gw.loop.Checkpoint(FOLDER / "wrapped")
        trainer = make_trainer(wrapper, saver, gradient_accumulation_steps=2)
        with warnings.catch_warnings(action="ignore"):
            trainer.train(2, shares[RANK].copy, wrapper, val_fn=shares[RANK].copy)
        by_hand(oracle, shares, 2, 2)
        assert_agreed(net, oracle)
        make_trainer(bare := make_net()).load(saver.last_path)
        assert_agreed(bare, oracle)
    trainer.save(path := FOLDER / f"saved-{RANK}", "net", "mlp")
    assert path.exists() == (RANK == 0)
    assert RANK or safetensors.torch.load_file(path).keys() == net.state_dict().keys()
    wrapper = DistributedDataParallel(make_net(), static_graph=True)
    with pytest.raises(gw.GradwoodError, match="static_graph"):
        make_trainer(wrapper).train(1, list, wrapper)


class Branching(nn.Module):
    """Some batches miss `rare`, all miss `never`, and the trunk is recomputed going backward."""

    def __init__(self):
        super().__init__()
        self.trunk, self.rare, self.never = make_net(), make_net(seed=1), make_net(seed=2)

    def forward(self, x):
        outputs = checkpoint(self.trunk, x.clone().requires_grad_(), use_reentrant=True)
        rare = x[:, :1] > 1.2
        return outputs + rare * self.rare(x) if rare.any() else outputs


def parameters_that_a_worker_does_not_use():
    for window in (1, 2):
        shares, net, oracle = make_shares(), Branching(), Branching()
        make_trainer(net, gradient_accumulation_steps=window).train(2, shares[RANK].copy, net)
        by_hand(oracle, shares, window, 2)
        assert_agreed(net, oracle)


def plain_tensors_and_single_steps():
    shares, oracle = make_shares([[3, 1], [2, 0], [4, 4]]), nn.Linear(4, 1, bias=False).double()
    nn.init.zeros_(oracle.weight)
    weight = torch.full((1, 4), float(RANK), dtype=torch.float64, requires_grad=True)
    optimizer = gw.optim.SGD([weight], lr=0.1, momentum=0.9, weight_decay=0.1)
    trainer = make_trainer([weight], optimizer=optimizer)
    for batch in shares[RANK]:
        trainer.train_step(batch, lambda x: x @ weight.T)
    by_hand(oracle, shares, 1, 1)
    assert_same(weight, oracle.weight, 1e-9)


def sparse_gradients_and_closures():
    def embedding():
        torch.manual_seed(0)
        return nn.Embedding(10, 1, sparse=True).double()

    shares = make_shares()
    codes = [[((x[:, 0] * 3).long().abs() % 10, y) for x, y in local] for local in shares]
    for make, data, kind in [
        (embedding, codes, lambda net: torch.optim.SGD(net.parameters(), 0.1)),
        (make_net, shares, lambda net: torch.optim.LBFGS(net.parameters(), 0.1, max_iter=3)),
    ]:
        net, oracle = make(), make()
        config = {"max_grad_norm": None, "gradient_accumulation_steps": 2}
        make_trainer(net, optimizer=kind(net), **config).train(1, data[RANK].copy, net)
        by_hand(oracle, data, 2, 1, kind(oracle), clip=None)
        assert_agreed(net, oracle)


def a_layer_thawed_along_the_way():
    shares, net, oracle = make_shares(), make_net(), make_net()
    optimizer = sgd(oracle.parameters())
    thaw = on("epoch_begin", lambda context: net[0].requires_grad_(context.epoch == 1) and None)
    make_trainer(net, thaw).train(3, shares[RANK].copy, net)
    for epoch in range(3):
        oracle[0].requires_grad_(epoch == 1)
        by_hand(oracle, shares, 1, 1, optimizer)
    assert_agreed(net, oracle)


def buffers_come_from_a_worker_that_had_batches():
    net = make_net(nn.BatchNorm1d(8))
    make_trainer(net).train(1, make_shares([[], [3, 4], [5]])[RANK].copy, net)
    assert net[1].num_batches_tracked == 2
    assert_agreed(net)


def validation_is_over_all_the_workers_batches():
    shares, held_out, net = make_shares(), make_shares([[], [3, 1, 7], [2]]), make_net()
    stopping = gw.loop.EarlyStopping(1, min_delta=100, monitor="worst", restore_best=True)
    trainer = make_trainer(net, stopping)
    trainer.add_metric("worst", lambda outputs, y: (outputs - y).abs().max(), maximize=False)
    result = trainer.train(9, shares[RANK].copy, net, val_fn=held_out[RANK].copy)
    x, y = joined(batch for local in held_out for batch in local)
    loss = nn.functional.mse_loss(net(x), y).item()
    assert (result.final_epoch, result.stopped_early) == (2, True)
    assert trainer.metrics.val_losses[0] == pytest.approx(loss)
    assert trainer.metrics.metrics["worst"][0] == pytest.approx((net(x) - y).abs().max().item())
    assert trainer.evaluate(held_out[RANK]) == pytest.approx(loss)
    assert all(each == trainer.metrics for each in gathered(trainer.metrics))


def metrics_see_every_workers_text():
    seen, net = [], make_net()
    local = make_shares([[], [3, 1], [2]])[RANK]
    held_out = [(x, {"y": y, "text": [f"worker {RANK}"] * len(y)}) for x, y in local]
    trainer = make_trainer(net)
    trainer.set_loss(lambda outputs, targets: nn.functional.mse_loss(outputs, targets["y"]))
    trainer.add_metric("rows", lambda _, targets: seen.extend(targets["text"]) or 0)
    trainer.train(1, list, net, val_fn=held_out.copy)
    assert seen == ["worker 1"] * 4 + ["worker 2"] * 2 * (SIZE > 2)
    once = iter(held_out)
    with pytest.raises(gw.GradwoodError, match="used up"):
        trainer.train(2, list, net, val_fn=lambda: once)


def a_worker_with_no_validation_batch_gets_the_scores_of_a_class_it_has_not_seen():
    class Outputs:
        def __init__(self, values):
            self.values = values

    net, held_out = make_net(), make_shares([[], [3, 1], []])[RANK]
    trainer = make_trainer(net)
    trainer.set_loss(lambda outputs, y: nn.functional.mse_loss(outputs.values, y))
    trainer.add_metric("rows", lambda outputs, _: sum(len(each.values) for each in outputs))
    trainer.train(1, list, lambda x: Outputs(net(x)), val_fn=held_out.copy)
    assert trainer.metrics.metrics == {"rows": [4]}


def one_workers_nan_is_skipped_by_all():
    shares, net, oracle = make_shares(), make_net(), make_net()
    shares[1][0][0][0, 0] = torch.nan
    trainer = make_trainer(net, on_nonfinite="skip", gradient_accumulation_steps=2)
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.train(1, shares[RANK].copy, net)
    by_hand(oracle, [local[2:] for local in shares], 2, 1)
    assert (trainer.skipped_updates, len(caught)) == (1, int(RANK == 0))
    assert_agreed(net, oracle)


def float16_backs_off_on_all():
    net = make_net().float()
    local = [(x.float(), y.float() * (1 + 30 * RANK)) for x, y in make_shares()[RANK]]
    trainer = make_trainer(net, precision="float16")
    trainer.train(4, local.copy, net)
    assert 0 < trainer._updater.updates < 16
    assert_agreed(net)


def a_distributed_sampler_is_given_each_epoch():
    rows = TensorDataset(torch.arange(48.0).double().view(12, 4), torch.zeros(12, 1).double())
    loader, seen, net = (
        DataLoader(rows, 2, sampler=DistributedSampler(rows, SIZE, RANK)),
        [],
        make_net(),
    )
    make_trainer(net).train(2, lambda: loader, lambda x: seen.extend(x[:, 0].tolist()) or net(x))
    first, second = seen[: len(seen) // 2], seen[len(seen) // 2 :]
    assert first != second
    assert sorted(row for local in gathered(second) for row in local) == list(range(0, 48, 4))
    with warnings.catch_warnings(record=True, action="always") as caught:
        make_trainer(net).train(2, lambda: DataLoader(rows, 2), net)
    assert ["does not divide" in str(each.message) for each in caught] == [True] * (RANK == 0)


def _stop_after(steps):
    stop = gw.loop.CallbackAction.STOP
    return on("step_end", lambda context: stop if context.global_step + 1 == steps else None)


def resuming_gives_the_same_bits():
    sizes = [[4] * 5, [4] * 2, [4] * 4]
    rows = TensorDataset(*(part.float() for part in joined(make_shares(sizes)[RANK])))

    def run(*callbacks, resume=None, wrap=lambda net: net):
        net = wrap(make_net(nn.BatchNorm1d(8), nn.Dropout(0.3)).float())
        trainer = make_trainer(net, *callbacks, gradient_accumulation_steps=2, seed=3)
        trainer.train(3, lambda: DataLoader(rows, 4, shuffle=True), net, resume=resume)
        return list(net.state_dict().values()), trainer.metrics.losses

    for wrap in (lambda net: net, DistributedDataParallel):
        unbroken = run(wrap=wrap)
        for steps in (3, 7, 10):
            run(gw.loop.Checkpoint(FOLDER / "broken"), _stop_after(steps), wrap=wrap)
            assert_same(run(resume=FOLDER / "broken", wrap=wrap), unbroken)


def resuming_on_another_number_of_workers():
    """A step of the workers takes what SIZE steps take alone, so the windows are the same rows."""
    batches, unbroken = make_shares([[2] * 4 * SIZE])[0], make_net()
    by_hand(unbroken, [batches], 2 * SIZE, 2)
    folder = FOLDER / "regrouped"

    net, stop = make_net(), _stop_after(3)
    trainer = make_trainer(net, gw.loop.Checkpoint(folder), stop, gradient_accumulation_steps=2)
    trainer.train(2, batches[RANK::SIZE].copy, net)
    with workers.alone():
        net = make_net(seed=5)
        trainer = make_trainer(net, gradient_accumulation_steps=2 * SIZE)
        trainer.train(2, batches.copy, net, resume=folder)
    assert_agreed(net, unbroken)

    with workers.alone():
        net, saver = make_net(), gw.loop.Checkpoint(folder := folder / str(RANK))
        config = {"gradient_accumulation_steps": 2 * SIZE}
        make_trainer(net, saver, _stop_after(2 * SIZE), **config).train(2, batches.copy, net)
    net = make_net(seed=5)
    trainer = make_trainer(net, gradient_accumulation_steps=2)
    trainer.train(2, batches[RANK::SIZE].copy, net, resume=folder)
    assert_agreed(net, unbroken)


def different_models_are_refused():
    net = make_net(*[nn.Linear(8, 8)] * (RANK == 1))
    with pytest.raises(gw.GradwoodError, match="Worker 1's model differs"):
        make_trainer(net).train(1, list, net)


def one_workers_nan_is_blamed_on_all():
    for phase, spoil in [("forward", lambda x: x - x - 1), ("backward", lambda x: x - x)]:
        net = make_net()
        before = copy.deepcopy(net)

        def forward(x, net=net, spoil=spoil):
            return spoil(net(x)).sqrt() if RANK == 1 else net(x)

        with pytest.raises(gw.debug.NonFiniteError, match="worker 1") as caught:
            make_trainer(net).train(1, make_shares()[RANK].copy, forward)
        assert caught.value.blame.phase == phase
        assert ".sqrt()" in caught.value.blame.source
        assert_agreed(net, before)


def steps_and_the_parts_of_a_loss_count_over_all_workers():
    def loss(outputs, targets):
        return {"loss": nn.functional.mse_loss(outputs, targets), "target": targets.mean()}

    net, oracle, shares = make_net(), make_net(), make_shares()
    trainer = make_trainer(net)
    trainer.set_loss(loss)
    trainer.train(None, shares[RANK], val_fn=shares[RANK], max_steps=4, validate_every=2)
    by_hand(oracle, shares, 1, 1)
    assert_same(net.state_dict(), oracle.state_dict(), 1e-9)
    first_two, everything = (joined(b for share in shares for b in share[:n])[1] for n in (2, 5))
    assert trainer.metrics.metrics["target"][0] == pytest.approx(first_two.mean().item())
    assert trainer.metrics.metrics["val_target"] == pytest.approx([everything.mean().item()] * 2)


CASES = [
    steps_and_the_parts_of_a_loss_count_over_all_workers,
    uneven_batches_give_the_joined_batches_updates,
    no_batches_anywhere,
    gradients_are_exchanged_once_a_window,
    a_wrapper_of_the_users_leaves_no_prefix,
    parameters_that_a_worker_does_not_use,
    plain_tensors_and_single_steps,
    sparse_gradients_and_closures,
    a_layer_thawed_along_the_way,
    buffers_come_from_a_worker_that_had_batches,
    validation_is_over_all_the_workers_batches,
    metrics_see_every_workers_text,
    a_worker_with_no_validation_batch_gets_the_scores_of_a_class_it_has_not_seen,
    one_workers_nan_is_skipped_by_all,
    float16_backs_off_on_all,
    a_distributed_sampler_is_given_each_epoch,
    resuming_gives_the_same_bits,
    resuming_on_another_number_of_workers,
    different_models_are_refused,
    one_workers_nan_is_blamed_on_all,
]


def no_block_is_needed():
    shares, net, oracle = make_shares(), make_net(seed=RANK), make_net()
    trainer = make_trainer(net)
    trainer.train(1, shares[RANK].copy, net)
    for step in zip_longest(*shares, fillvalue=gw.Batch(None, None, 0)):
        trainer.train_step(step[RANK])
    trainer.save(path := FOLDER / f"bare-{RANK}", "net", "mlp")
    by_hand(oracle, shares, 1, 2)
    assert_same(net.state_dict(), oracle.state_dict(), 1e-9)
    assert path.exists() == (RANK == 0)


def _fail_going_backward(_):
    raise KeyError("the last case")


def an_error_ends_all():
    """The others are waiting for its gradients by then."""
    net = make_net()
    if RANK == 1:
        net[0].weight.register_hook(_fail_going_backward)
    make_trainer(net).train(1, make_shares()[RANK].copy, net)


if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)
    os.chdir(FOLDER)  # a run that fails saves its step in the working directory
    no_block_is_needed()
    with gw.distributed():
        for case in CASES:
            case()
            print(case.__name__, flush=True)
    print("all passed", flush=True)
    an_error_ends_all()
