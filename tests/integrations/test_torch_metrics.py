"""torchmetrics in the Trainer."""

import pytest

torchmetrics = pytest.importorskip("torchmetrics")

import torch  # noqa: E402
from torchmetrics.classification import MulticlassAccuracy, MulticlassHammingDistance  # noqa: E402

import gradwood as gw  # noqa: E402


def test_metrics_and_collections_work_as_they_are():
    torch.manual_seed(0)
    net, x = torch.nn.Linear(3, 3), torch.randn(50, 3)
    y = x.argmax(1)
    batches = list(zip(x.split(16), y.split(16), strict=True))
    trainer = gw.Trainer(net, torch.optim.SGD(net.parameters(), 0.3))
    trainer.set_loss(torch.nn.CrossEntropyLoss())
    members = {"right": MulticlassAccuracy(3, average="micro")}
    members["wrong"] = MulticlassHammingDistance(3, average="micro")
    trainer.add_metric(torchmetrics.MetricCollection(members, prefix="val_"))
    trainer.add_metric("recall", MulticlassAccuracy(3, average=None))
    watchers = [gw.loop.EarlyStopping(monitor=name) for name in ("val_right", "val_wrong")]
    trainer.callbacks.extend(watchers)
    trainer.train(4, batches, val_fn=batches)

    hits, history = (net(x).argmax(1) == y).float(), trainer.metrics.metrics
    scores = trainer.evaluate(batches, metrics=True)
    assert scores["val_right"] == history["val_right"][-1] == pytest.approx(hits.mean().item())
    assert scores["recall_2"] == pytest.approx(hits[y == 2].mean().item())
    best = [max(history["val_right"]), min(history["val_wrong"])]
    assert [watcher.best_score for watcher in watchers] == best and len({*history["val_right"]}) > 1
