"""Mappings as batches, a model's own loss, and the parts of a loss."""

import csv
from types import SimpleNamespace

import pytest
import torch
from nets.kit import assert_same_bits, make_batches, make_net, make_trainer
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, TensorDataset

import gradwood as gw


class Tagger(nn.Module):
    def __init__(self, wrap=lambda loss, logits: {"loss": loss, "logits": logits}):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.wrap = nn.Embedding(5, 3), wrap

    def forward(self, tokens, labels=None):
        logits = self.table(tokens)
        if labels is None:
            return logits
        return self.wrap(cross_entropy(logits.flatten(0, 1), labels.flatten()), logits)


def tagged():
    """Four rows with 1, 2, 6 and 0 scored tokens."""
    generator = torch.Generator().manual_seed(0)
    tokens, labels = (torch.randint(n, (4, 6), generator=generator) for n in (5, 3))
    labels[torch.arange(6) >= torch.tensor([[1], [2], [6], [0]])] = -100
    return [{"tokens": row, "labels": tags} for row, tags in zip(tokens, labels, strict=True)]


def trainer_of(model, **config):
    return gw.Trainer(model, torch.optim.SGD(model.parameters(), 0.5), gw.TrainConfig(**config))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda loss, _: loss,
        lambda loss, _: {"loss": loss},
        lambda loss, _: SimpleNamespace(loss=loss),
        None,
    ],
    ids=["scalar", "key", "attribute", "set_loss"],
)
def test_accumulating_masked_labels_equals_one_large_batch(wrap):
    model, expected = Tagger(wrap), Tagger()
    trainer = trainer_of(model, gradient_accumulation_steps=4)
    if wrap is None:
        trainer.set_loss(lambda logits, y: cross_entropy(logits.flatten(0, 1), y.flatten()))
    result = trainer.train(1, DataLoader(tagged(), 1))

    loss = expected(**next(iter(DataLoader(tagged(), 4))))["loss"]
    loss.backward()
    torch.optim.SGD(expected.parameters(), 0.5).step()
    torch.testing.assert_close(model.table.weight, expected.table.weight)
    assert result.final_loss == pytest.approx(loss.item())


def test_a_loader_trains_as_a_function_that_returns_it_does():
    loader = DataLoader(TensorDataset(*make_batches(12)[0]), 4, shuffle=True)
    nets = make_net(), make_net()
    make_trainer(nets[0], seed=1).train(2, loader, val_fn=loader)
    make_trainer(nets[1], seed=1).train(2, lambda: loader, val_fn=lambda: loader)
    assert_same_bits(*nets)


def test_a_mapping_is_passed_whole_to_a_function_that_takes_it_whole():
    model, tokens = Tagger(), torch.tensor([[1, 2]])
    trainer, expected = trainer_of(model), model(tokens)
    assert trainer.predict({"tokens": tokens}).equal(expected)
    assert trainer.predict({"tokens": tokens}, lambda row: model(row["tokens"])).equal(expected)
    assert trainer.predict({"tokens": tokens}, lambda *rows: model(**rows[0])).equal(expected)


def test_a_model_without_a_loss_is_explained():
    trainer = trainer_of(Tagger())
    assert trainer.loss_fn is None
    with pytest.raises(gw.GradwoodError, match="no loss of its own"):
        trainer.train(1, [{"tokens": torch.tensor([[1]])}])
    trainer.set_loss(mse_loss)
    assert trainer.loss_fn is mse_loss


def test_the_parts_of_a_loss_are_averaged_and_logged(tmp_path):
    def loss(outputs, targets):
        return {"loss": mse_loss(outputs, targets), "size": targets.abs().mean(), "two": 2}

    batches = make_batches(2, 6)
    trainer = make_trainer(make_net(), gw.loop.CSVLogger(tmp_path / "log.csv", 1))
    trainer.set_loss(loss)
    trainer.train(1, batches, val_fn=batches[:1])
    first, everything = batches[0][1].abs().mean(), torch.cat([y for _, y in batches]).abs().mean()
    expected = {"size": everything, "two": 2, "val_size": first, "val_two": 2}
    found = {name: value for name, (value,) in trainer.metrics.metrics.items()}
    assert found == pytest.approx({name: float(value) for name, value in expected.items()})
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert (float(rows[0]["step_size"]), float(rows[2]["size"])) == (first, found["size"])


@pytest.mark.parametrize("name", ["gap", "val_gap"])
def test_a_part_may_not_share_a_metrics_name(name):
    trainer, batches = make_trainer(make_net()), make_batches(2)
    trainer.set_loss(lambda outputs, targets: {"loss": mse_loss(outputs, targets), "gap": 1.0})
    trainer.add_metric(name, mse_loss)
    with pytest.raises(gw.GradwoodError, match="both a part of the loss and a metric"):
        trainer.train(1, batches, val_fn=batches)


def test_predict_passes_a_mapping_whole_if_training_did():
    def forward(x):
        return net(x["x"])

    net, ((x, y),) = make_net(), make_batches(2)
    trainer = make_trainer(net)
    trainer.train(1, [({"x": x}, y)], forward)
    assert trainer.predict({"x": x}, forward).equal(net(x))


class Hits:
    higher_is_better = True

    def reset(self):
        self.hits = self.count = 0

    def update(self, logits, labels):
        self.hits += (logits.argmax(-1) == labels).sum().item()
        self.count += (labels >= 0).sum().item()

    def compute(self):
        return {"share": self.hits / self.count, "both": torch.tensor([self.hits, self.count])}


def test_a_metric_with_state_sees_batches_of_any_length_one_at_a_time():
    model, rows = Tagger(), tagged()[:3]
    batches = [
        {k: v[None, :n] for k, v in row.items()} for row, n in zip(rows, (2, 3, 6), strict=True)
    ]
    trainer = trainer_of(model)
    trainer.add_metric("hits", Hits())
    trainer.add_callback(stopping := gw.loop.EarlyStopping(monitor="hits_share"))
    trainer.train(3, batches, val_fn=batches)

    hits = sum((model(row["tokens"]).argmax(-1) == row["labels"]).sum().item() for row in rows)
    assert trainer.evaluate(batches, metrics=True) == {
        "val_loss": trainer.evaluate(batches),
        "hits_share": hits / 9,
        "hits_both_0": hits,
        "hits_both_1": 9,
    }
    assert stopping.best_score == max(trainer.metrics.metrics["hits_share"])
