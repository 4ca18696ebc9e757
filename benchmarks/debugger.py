"""What the always-on checks and tracing add to the training step of a small transformer.

Run: python benchmarks/debugger.py [--width 256] [--rounds 12] [--threads 1]
"""

import argparse
import random
import statistics
import sys
import time
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch import nn
from torch.optim import AdamW

import gradwood as gw

BATCH, LENGTH = 8, 64


class Transformer(nn.Module):
    def __init__(self, width):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def forward(self, x):
        return self.encoder(x, mask=self.causal)


def contenders(width):
    """Each entry is a context and a step. All share one model, and so the same memory."""
    torch.manual_seed(0)
    model, loss_fn = Transformer(width), nn.MSELoss()
    optimizer = AdamW(model.parameters(), lr=1e-4)
    x, y = torch.randn(2, BATCH, LENGTH, width)

    def plain():
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        optimizer.step()

    # With clipping off, all that the Trainer adds to the plain step is there for the check.
    trainer = gw.Trainer(model, optimizer)
    trainer.set_loss(loss_fn)
    guard = None

    @contextmanager
    def guarded():
        nonlocal guard
        with gw.debug.guard(model, optimizer) as guard:
            yield

    tracer = gw.debug.trace()
    return tracer, {
        "plain step": (nullcontext, plain),
        "Trainer, always-on check": (nullcontext, lambda: trainer.train_step((x, y), model)),
        "guard": (guarded, plain),
        "guard.run": (guarded, lambda: guard.run(lambda _: plain(), (x, y))),
        "trace() for blame": (lambda: tracer, plain),
        "trace(OnNaN())": (lambda: gw.debug.trace(gw.debug.OnNaN()), plain),
        "trace(Always())": (lambda: gw.debug.trace(gw.debug.Always()), plain),
        "detect_anomaly": (torch.autograd.detect_anomaly, plain),
    }


def share_outside_pytorch(context, step, steps=100):
    """The share of a step spent outside the model's layers, autograd's engine and Adam's formula.

    A difference of 1% between whole steps drowns in noise; this times it within one step. Hooks
    run outside those three, and 100 steps include the guard's periodic look at all the weights.
    """
    inside = 0.0

    def timed(function):
        def call(*args, **kwargs):
            nonlocal inside
            start = time.process_time()
            result = function(*args, **kwargs)
            inside += time.process_time() - start
            return result

        return call

    parts = (
        (nn.TransformerEncoder, "forward"),
        (torch.autograd, "_engine_run_backward"),
        (sys.modules["torch.optim.adam"], "adam"),
    )
    with ExitStack() as stack:
        for owner, name in parts:
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        stack.enter_context(context())
        step()  # a guard's first update is made on trial
        inside, start = 0.0, time.process_time()
        for _ in range(steps):
            step()
        return (time.process_time() - start) / inside - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    warnings.filterwarnings("ignore", "Anomaly Detection")
    tracer, runs = contenders(options.width)

    # Taking turns, and comparing within each round, cancels the machine's drift.
    seconds = {name: [] for name in runs}
    order = random.Random(0)
    for _ in range(options.rounds):
        for name in order.sample(list(runs), len(runs)):
            context, step = runs[name]
            with context():
                step()  # untimed: the first step pays for the heap that another contender left
                for _ in range(2):
                    start = time.process_time()
                    step()
                    seconds[name].append(time.process_time() - start)
    assert tracer.blame is None

    print(f"{'':26}{'ms':>8}{'ratio':>8}   quartiles")
    for name, times in seconds.items():
        ratios = [own / plain for own, plain in zip(times, seconds["plain step"], strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        print(f"{name:26}{statistics.median(times) * 1e3:8.1f}{middle:8.3f}   {low:.3f}-{high:.3f}")
    shares = {name: share_outside_pytorch(*runs[name]) for name in list(runs)[:4]}
    plain = shares.pop("plain step")
    for name, share in shares.items():
        print(f"{name}, timed within the step: {(share - plain) / (1 + plain):+.2%}")


if __name__ == "__main__":
    main()
