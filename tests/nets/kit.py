"""Small nets and data for the Trainer's tests."""

import torch
from torch import nn

import gradwood as gw


def make_net(*, noisy=False):
    torch.manual_seed(0)
    middle = [nn.BatchNorm1d(8), nn.Dropout(0.3)] if noisy else []
    return nn.Sequential(nn.Linear(4, 8, bias=not noisy), *middle, nn.Tanh(), nn.Linear(8, 1))


def make_batches(*sizes):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(sum(sizes), 4, generator=generator)
    return list(zip(inputs.split(sizes), inputs.sum(1, keepdim=True).split(sizes), strict=True))


def make_trainer(net, *callbacks, optimizer=None, **config):
    optimizer = optimizer or gw.optim.SGD(net.named_parameters(), lr=0.1, momentum=0.9)
    trainer = gw.Trainer(net, optimizer, gw.TrainConfig(**config))
    trainer.set_loss(nn.MSELoss())
    for callback in callbacks:
        trainer.add_callback(callback)
    return trainer


def on(event, hook):
    return type("Hook", (gw.loop.Callback,), {f"on_{event}": staticmethod(hook)})()


def assert_same_bits(net, other):
    torch.testing.assert_close(net.state_dict(), other.state_dict(), rtol=0, atol=0)
