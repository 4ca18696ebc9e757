"""Time the Trainer and SGD beside their peers, in one process and on the same threads.

    python benchmarks/trainer.py [trainer] [guard] [sgd] [loop] [--threads N]

Contenders take turns, and each one's median is shown. Ignite and Lightning are left out if they
are not installed.
"""

import argparse
import logging
import statistics
import time
import warnings
from importlib.util import find_spec

import torch
from torch import nn

import gradwood as gw

STEPS = 300
SETTINGS = {"lr": 0.01, "momentum": 0.9}


def tiny_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))


# Each of these returns a function that runs one epoch: forward, loss, backward, clipping to norm 1,
# an SGD step with momentum, and reading the loss out.
def with_gradwood(net, batches):
    optimizer = gw.optim.SGD(net.named_parameters(), **SETTINGS)
    trainer = gw.Trainer(net, optimizer, gw.TrainConfig(max_grad_norm=1.0))
    trainer.set_loss(nn.MSELoss())
    return lambda: trainer.train(1, lambda: batches, net)


def plain_step(net, on_optimizer=lambda _: None, **options):
    optimizer, loss_fn = torch.optim.SGD(net.parameters(), **SETTINGS, **options), nn.MSELoss()
    parameters = list(net.parameters())
    on_optimizer(optimizer)

    def step(inputs, targets):
        optimizer.zero_grad()
        loss = loss_fn(net(inputs), targets)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return loss.item()

    return step


def by_hand(net, batches, **options):
    step = plain_step(net, **options)
    return lambda: sum(step(*batch) for batch in batches)


def with_ignite(net, batches):
    from ignite.engine import Engine

    step = plain_step(net)
    engine = Engine(lambda _, batch: step(*batch))
    return lambda: engine.run(batches, max_epochs=1)


def with_lightning(net, batches):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.loss_fn = net, nn.MSELoss()

        def training_step(self, batch):
            return self.loss_fn(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer

    optimizer, model = torch.optim.SGD(net.parameters(), **SETTINGS), Model()
    loader = torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)
    trainer = lightning.Trainer(
        accelerator="cpu", barebones=True, gradient_clip_val=1.0, max_epochs=0
    )

    def epoch():
        trainer.fit_loop.max_epochs += 1
        trainer.fit(model, loader)

    return epoch


def compare(title, contenders, steps, turns):
    """Print each contender's time for one of its `steps`, and its ratio to the second one's."""
    times = {name: [] for name in contenders}
    # With one thread, processor time leaves out whatever else the machine is doing.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    for _ in range(turns + 1):
        for name, run in contenders.items():
            started = clock()
            run()
            times[name].append((clock() - started) / steps)
    medians = {name: statistics.median(taken[1:]) for name, taken in times.items()}
    print(title)
    for name, median in medians.items():
        print(f"  {name:<34}{median * 1e6:>9.1f} µs {median / [*medians.values()][1]:>6.2f}×")


def time_trainer():
    torch.manual_seed(1)
    batches = [(x, x[:, :4].sum(1, keepdim=True)) for x in torch.randn(STEPS, 32, 16)]
    builders = {
        "gradwood Trainer and SGD": with_gradwood,
        "by hand, torch.optim.SGD": by_hand,
        "by hand, fused=True": lambda net, batches: by_hand(net, batches, fused=True),
    }
    for peer, build in (("ignite", with_ignite), ("lightning", with_lightning)):
        if find_spec(peer):
            builders[peer.title()] = build
    nets = {name: tiny_mlp() for name in builders}
    epochs = {name: build(nets[name], batches) for name, build in builders.items()}
    compare("A step of a 16-32-1 MLP on 32 rows", epochs, STEPS, turns=9)
    # The same work gives the same model, up to rounding that 3,000 steps have amplified.
    losses = (nn.functional.mse_loss(net(batches[0][0]), batches[0][1]) for net in nets.values())
    print("  final losses:", *(f"{loss.item():.2e}" for loss in losses))


def time_guard():
    """A guard sees every backward pass in the process, so it is removed between its turns."""
    torch.manual_seed(1)
    batches = [(x, x[:, :4].sum(1, keepdim=True)) for x in torch.randn(STEPS, 32, 16)]
    net, optimizers = tiny_mlp(), []
    step = plain_step(net, optimizers.append)

    def epoch():
        return sum(step(*batch) for batch in batches)

    def guarded():
        with gw.debug.guard(net, optimizers):
            epoch()

    compare("The same step under a guard", {"guarded": guarded, "by hand": epoch}, STEPS, turns=9)


def time_sgd():
    for title, count, size, steps in (
        ("100 tensors of 256", 100, 256, 200),
        ("10M parameters in 10 tensors", 10, 1_000_000, 10),
    ):
        parameters = [torch.randn(size, requires_grad=True) for _ in range(count)]
        for parameter in parameters:
            parameter.grad = torch.randn(size)
        for momentum in (0.9, 0):
            settings = SETTINGS | {"momentum": momentum}
            optimizers = {
                "gradwood SGD": gw.optim.SGD(parameters, **settings),
                "torch, fused=True": torch.optim.SGD(parameters, **settings, fused=True),
                "torch, foreach=True": torch.optim.SGD(parameters, **settings, foreach=True),
            }
            runs = {name: repeated(each.step, steps) for name, each in optimizers.items()}
            compare(f"An SGD step, {title}, momentum {momentum}", runs, steps, turns=15)


def repeated(function, times):
    return lambda: [function() for _ in range(times)]


def time_loop():
    class Idle(gw.loop.Trainable):
        lr = 0.1
        set_lr = step = snapshot = restore = state_dict = load_state_dict = lambda *_: None

        def end_epoch(self):
            return gw.loop.Evaluation(1.0, {"rmse": 1.0})

    epochs = 10_000
    runs = {
        "with EarlyStopping": lambda: gw.loop.run(Idle(), epochs, [gw.loop.EarlyStopping(epochs)]),
        "no callbacks": lambda: gw.loop.run(Idle(), epochs),
    }
    compare("The loop's own cost for an epoch of one step", runs, epochs, turns=5)


def main():
    parts = {"trainer": time_trainer, "guard": time_guard, "sgd": time_sgd, "loop": time_loop}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(f"torch {torch.__version__}, {options.threads} threads")
    for name in options.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
