"""What the always-on check and tracing add to the training step of a small transformer.

Run: python benchmarks/debugger.py [--width 256] [--rounds 12] [--threads 1]
"""

import argparse
import random
import statistics
import time
import warnings
from contextlib import ExitStack, nullcontext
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
    tracer = gw.debug.trace()
    return tracer, {
        "plain step": (nullcontext, plain),
        "Trainer, always-on check": (nullcontext, lambda: trainer.train_step((x, y), model)),
        "trace() for blame": (lambda: tracer, plain),
        "trace(OnNaN())": (lambda: gw.debug.trace(gw.debug.OnNaN()), plain),
        "trace(Always())": (lambda: gw.debug.trace(gw.debug.Always()), plain),
        "detect_anomaly": (torch.autograd.detect_anomaly, plain),
    }


def share_outside_pytorch(step, steps=10):
    """The share of a step spent outside the modules, backward() and the optimizer's step.

    A difference of 1% between whole steps drowns in noise; this times it within one step.
    """
    inside, depth = 0.0, 0

    def timed(function):
        def call(*args, **kwargs):
            nonlocal inside, depth
            start, depth = time.perf_counter(), depth + 1
            result = function(*args, **kwargs)
            depth -= 1
            inside += 0 if depth else time.perf_counter() - start
            return result

        return call

    with ExitStack() as patches:
        for owner, name in (nn.Module, "__call__"), (torch.Tensor, "backward"), (AdamW, "step"):
            patches.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        start = time.perf_counter()
        for _ in range(steps):
            step()
        return (time.perf_counter() - start) / inside - 1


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
                    start = time.perf_counter()
                    step()
                    seconds[name].append(time.perf_counter() - start)
    assert tracer.blame is None

    print(f"{'':26}{'ms':>8}{'ratio':>8}   quartiles")
    for name, times in seconds.items():
        ratios = [own / plain for own, plain in zip(times, seconds["plain step"], strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        print(f"{name:26}{statistics.median(times) * 1e3:8.1f}{middle:8.3f}   {low:.3f}-{high:.3f}")
    plain, checked = (share_outside_pytorch(runs[name][1]) for name in list(runs)[:2])
    print(f"The always-on check, timed within the step: {checked - plain:+.2%}")


if __name__ == "__main__":
    main()
