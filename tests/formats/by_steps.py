"""A run by steps, whose checkpoint and failing step `python -m formats.by_steps` wrote once."""

import contextlib
from pathlib import Path

import torch

import gradwood as gw

FOLDER = Path(__file__).with_name("checkpoint-3")


def make_net():
    net = torch.nn.Linear(1, 1)
    torch.nn.init.ones_(net.weight), torch.nn.init.ones_(net.bias)
    return net


def loss(outputs, targets):
    return {"loss": (outputs - targets).square().mean(), "gap": (outputs - targets).abs().mean()}


def trained(*callbacks, max_steps=8, resume=None):
    net = make_net()
    trainer = gw.Trainer(net, gw.optim.SGD(net, lr=0.05), gw.TrainConfig(save_failed_step=FOLDER))
    trainer.set_loss(loss)
    trainer.callbacks.extend([gw.loop.EMA(0.5), *callbacks])
    batches = [(x, 5 * x) for x in torch.linspace(-3, 3, 12)[:, None].split(4)]
    limits = {"max_steps": max_steps, "validate_every": 2}
    trainer.train(None, batches, val_fn=batches, resume=resume, **limits)
    return trainer


if __name__ == "__main__":
    FOLDER.mkdir()
    made = trained(gw.loop.Checkpoint(FOLDER, save_best=False), max_steps=4)
    made.metrics.steps = 0
    with contextlib.suppress(gw.debug.NonFiniteError):
        made.train_step((torch.tensor([[1.0], [torch.nan]]), torch.ones(2, 1)))
    (FOLDER / "failed-step.html").unlink()
