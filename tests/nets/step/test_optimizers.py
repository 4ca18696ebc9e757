"""Several optimizers: sharing a loss, and taking turns."""

import pytest
import torch
from nets.kit import assert_same_bits, make_batches, make_net, make_trainer, on
from torch import nn
from torch.nn.functional import mse_loss, softplus

import gradwood as gw


def muon_and_adamw(net):
    matrices, rest = ([p for p in net.parameters() if p.ndim == ndim] for ndim in (2, 1))
    return [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(rest, 0.01)]


def test_each_of_two_optimizers_follows_its_schedule_through_a_resume(tmp_path):
    batches, expected = make_batches(4, 4, 4), make_net()
    optimizers = muon, adamw = muon_and_adamw(expected)
    for step, (x, y) in enumerate(batches * 2):
        muon.param_groups[0]["lr"], adamw.param_groups[0]["lr"] = 0.02 * 0.5**step, 0.1 / (step + 1)
        expected.zero_grad()
        mse_loss(expected(x), y).backward()
        nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()

    for epochs, resume in (1, None), (2, tmp_path):
        optimizers = muon, adamw = muon_and_adamw(net := make_net())
        halving = gw.loop.Schedule(torch.optim.lr_scheduler.ExponentialLR(muon, 0.5), "step")
        falling = gw.loop.Schedule(lambda step: 0.1 / (step + 1), "step", optimizer=adamw)
        callbacks = halving, falling, gw.loop.Checkpoint(tmp_path)
        trainer = make_trainer(net, *callbacks, optimizer=optimizers, max_grad_norm=0.5)
        trainer.train(epochs, batches, resume=resume)
    assert trainer.optimizer is optimizers
    assert_same_bits(net, expected)


class Gan(nn.Module):
    def __init__(self, noise=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.generator = nn.Sequential(nn.Linear(4, 1), nn.Dropout(noise))
        self.critic = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))
        self.optimizers = {
            name: torch.optim.Adam(part.parameters(), 0.05) for name, part in self.named_children()
        }

    def forward(self, noise):
        return self.generator(noise)

    def critic_loss(self, fake, real):
        return (softplus(self.critic(fake)) + softplus(-self.critic(real))).mean()

    def generator_loss(self, fake, _):
        return softplus(-self.critic(fake)).mean()

    def trainer(self, *callbacks, **config):
        trainer = make_trainer(self, *callbacks, optimizer=self.optimizers, **config)
        trainer.set_loss(self.critic_loss, optimizer="critic")
        trainer.set_loss(self.generator_loss, optimizer=self.optimizers["generator"])
        return trainer


@pytest.mark.parametrize("sized", [True, False])
def test_a_gan_with_accumulation_equals_a_hand_written_one_on_large_batches(sized):
    gan, expected, events = Gan(), Gan(), []
    hooks = [
        on(name, lambda _, n=name: events.append(n)) for name in ("update_begin", "update_end")
    ]
    trainer, batches = (
        gan.trainer(*hooks, gradient_accumulation_steps=2),
        make_batches(3, 5, 2, 6, 8),
    )
    trainer.train(1, batches if sized else iter(batches), val_fn=batches)

    losses = {"critic": [], "generator": []}
    for noise, real in make_batches(8, 8, 8):
        for name, seen in losses.items():
            expected.zero_grad()
            seen.append(getattr(expected, f"{name}_loss")(expected(noise), real))
            seen[-1].backward()
            expected.optimizers[name].step()
    torch.testing.assert_close(gan.state_dict(), expected.state_dict())
    for name, seen in losses.items():
        assert trainer.metrics.metrics[f"{name}_loss"] == pytest.approx([sum(seen).item() / 3])
        assert f"val_{name}_loss" in trainer.metrics.metrics
    assert events == ["update_begin", "update_begin", "update_end"] * 3


@pytest.mark.parametrize("step", [0, 1, 3])
def test_a_gan_resumes_to_the_same_bits_within_a_window(step, tmp_path):
    def trained(*callbacks, resume=None):
        trainer = (gan := Gan(0.3)).trainer(*callbacks, gradient_accumulation_steps=3, seed=0)
        trainer.train(2, make_batches(*[4] * 5), resume=resume)
        return gan, trainer.metrics

    stop = on("step_end", lambda c: gw.loop.CallbackAction.STOP if c.global_step == step else None)
    trained(stop, gw.loop.Checkpoint(tmp_path))
    resumed, unbroken = trained(resume=tmp_path), trained()
    assert_same_bits(resumed[0], unbroken[0])
    assert resumed[1] == unbroken[1]


def test_a_nan_in_a_later_turn_is_blamed():
    trainer = Gan().trainer()
    trainer.set_loss(lambda fake, _: (-fake.abs()).log().mean(), optimizer="generator")
    with pytest.raises(gw.debug.NonFiniteError, match=r"aten\.log"):
        trainer.train(1, make_batches(4))


def test_misuse_is_explained():
    net = make_net()
    with pytest.raises(gw.GradwoodError, match="both hold a parameter"):
        gw.Trainer(net, [torch.optim.Adam(net.parameters()) for _ in "ab"])
    trainer = gw.Trainer(net, muon_and_adamw(net))
    with pytest.raises(gw.GradwoodError, match="one of the Trainer's"):
        trainer.set_loss(mse_loss, optimizer="critic")
    trainer.set_loss(mse_loss, optimizer=trainer.optimizer[0])
    with pytest.raises(gw.GradwoodError, match="optimizer_1 has no loss"):
        trainer.train(1, make_batches(4))
