"""The guard and SGD inside Lightning."""

import pytest

lightning = pytest.importorskip("lightning")

import torch  # noqa: E402
from debug import planted  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

import gradwood as gw  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(lightning.LightningModule):
    def __init__(self, optimizer=torch.optim.SGD):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.make_optimizer = planted.Planted(), optimizer

    def training_step(self, batch, index):
        loss = self.net(**batch)["loss"]
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters(), lr=0.01, momentum=0.9)


def fit(model, *callbacks, rows=None, resume=None, **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    options = {"max_epochs": 1, "accelerator": "cpu", **quiet, **options}
    trainer = lightning.Trainer(callbacks=list(callbacks), **options)
    trainer.fit(model, DataLoader(planted.rows()[:rows], 4), ckpt_path=resume)
    return trainer


@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate_grad_batches": 7, "gradient_clip_val": 1, "precision": "bf16-mixed"}],
)
def test_a_nan_at_step_300_is_saved_replayed_and_blamed(options, tmp_path):
    model, fresh = Model(), Model().eval()
    with pytest.raises(gw.debug.NonFiniteError) as caught:
        fit(model, gw.debug.LightningGuard(tmp_path), **options)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    planted.check(caught.value, lambda batch: fresh.training_step(batch, 0))


class Alternating(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleList([torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)])
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for turn, optimizer in enumerate(self.optimizers()):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            score = self.parts[1](self.parts[0](torch.ones(1))).sigmoid()
            self.manual_backward((score * ((index, turn) != (2, 1))).log().sum())  # culprit
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in self.parts]


def test_the_second_turn_of_manual_optimization_is_blamed(tmp_path):
    with pytest.raises(gw.debug.NonFiniteError) as caught:
        fit(Alternating(), gw.debug.LightningGuard(tmp_path), rows=16)
    assert caught.value.blame.source.endswith("# culprit") and caught.value.blame.iteration == 2


def test_our_sgd_under_the_guard_continues_a_run_of_torchs(tmp_path):
    fit(Model(), rows=16).save_checkpoint(path := tmp_path / "run.ckpt")
    options = {"rows": 16, "resume": path, "max_epochs": 2, "gradient_clip_val": 0.01}
    fit(expected := Model(), **options)
    fit(model := Model(gw.optim.SGD), callback := gw.debug.LightningGuard(tmp_path), **options)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    health = callback.guard.health
    assert (health.updates, health.clipped, callback.guard.iteration) == (4, 4, 7)
