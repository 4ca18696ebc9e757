"""What metrics are given, and which way they point."""

from collections import namedtuple
from dataclasses import make_dataclass
from functools import partial

import numpy as np
import pytest
import torch
from nets.kit import make_batches, make_net, make_trainer
from torch import nn
from torch.nn import functional
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import default_collate

import gradwood as gw
from gradwood import loop
from gradwood.loop.files.state_file import read_state
from gradwood.nets.data.joining import joined

Pair = namedtuple("Pair", "number text")
Record = make_dataclass("Record", ["number", "text"])


class Scripted:
    def __init__(self, higher_is_better):
        self.higher_is_better, self.scores = higher_is_better, iter([1, 3, 2, 0.5])

    def __call__(self, outputs, targets):
        return next(self.scores)


@pytest.mark.parametrize(
    ("make", "keywords", "rises"),
    [
        (lambda: Scripted(True), {}, True),
        (lambda: Scripted(False), {}, False),
        (lambda: Scripted(lambda: False), {}, False),
        (lambda: partial(Scripted(True).__call__), {}, True),
        (lambda: Scripted(True), {"maximize": False}, False),
        (lambda: Scripted(None), {"name": "auc"}, True),
    ],
)
def test_every_callback_follows_a_metrics_direction(tmp_path, make, keywords, rises):
    keywords, trainer = {"name": "score"} | keywords, make_trainer(make_net())
    name, plateau = keywords["name"], ReduceLROnPlateau(trainer.optimizer, factor=0.5, patience=0)
    trainer.add_callback(stopping := loop.EarlyStopping(9, monitor=name))
    trainer.add_callback(loop.Checkpoint(tmp_path, monitor=name))
    trainer.add_callback(loop.Schedule(plateau, monitor=name))
    trainer.add_metric(fn=make(), **keywords)
    trainer.train(4, make_batches(2).copy, val_fn=make_batches(2).copy)
    assert stopping.best_epoch == (1 if rises else 3)
    assert read_state(tmp_path / "best.ckpt")["history"]["epoch"] == stopping.best_epoch + 1
    assert trainer.metrics.learning_rates[2:] == ([0.1, 0.05] if rises else [0.05, 0.025])


@pytest.mark.parametrize(
    ("name", "message"), [("score", "maximize=True"), ("scor", "Did you mean")]
)
@pytest.mark.parametrize("kind", ["stopping", "checkpoint", "plateau"])
def test_an_unknown_direction_or_name_is_refused_before_any_step(tmp_path, kind, name, message):
    trainer = make_trainer(make_net())
    callbacks = {
        "stopping": loop.EarlyStopping(monitor=name),
        "checkpoint": loop.Checkpoint(tmp_path, monitor=name),
        "plateau": loop.Schedule(ReduceLROnPlateau(trainer.optimizer), monitor=name),
    }
    trainer.add_callback(callbacks[kind])
    trainer.add_metric("score", Scripted(None))
    with pytest.raises(gw.GradwoodError, match=message):
        trainer.train(1, make_batches(2).copy, val_fn=make_batches(2).copy)
    assert not trainer.metrics.steps


# Each makes the targets of some rows, so the oracle is to call it on all of them.
FORMS = {
    "text": lambda rows: [f"row {n}" for n in rows],
    "tuple of text": lambda rows: tuple(f"row {n}" for n in rows),
    "numbers": list,
    "array": lambda rows: np.array(rows),
    "array of text": lambda rows: np.array([f"row {n}" for n in rows]),
    "tokens": lambda rows: [["a"] * (n + 1) for n in rows],
    "ragged": lambda rows: [torch.ones(n + 4) for n in rows],
    "vectors": lambda rows: [torch.full((5,), n) for n in rows],
    "boxes": lambda rows: [{"boxes": torch.ones(n + 4, 4), "id": n} for n in rows],
    "collated": lambda rows: default_collate([(n, f"row {n}", {"id": n}) for n in rows]),
    "nested": lambda rows: {"a": (torch.tensor(rows), [str(n) for n in rows]), "b": None},
    "named": lambda rows: Pair(torch.tensor(rows), [str(n) for n in rows]),
    "dataclass": lambda rows: Record(torch.tensor(rows), [str(n) for n in rows]),
}


def given_to_a_metric(batches, forward):
    seen, trainer = [], make_trainer(make_net())
    trainer.set_loss(lambda *_: torch.zeros(()))
    trainer.add_metric("all", lambda *both: seen.extend(both) or 0)
    trainer.train(1, list, forward, val_fn=lambda: batches)
    return *seen, trainer


@pytest.mark.parametrize("sizes", [(3, 3), (2, 2, 2), (4, 2), (6,)])
@pytest.mark.parametrize("name", FORMS)
def test_a_metric_and_predict_see_every_row(name, sizes):
    form, parts = FORMS[name], torch.arange(6).split(sizes)
    batches = [gw.Batch(rows, form(rows.tolist()), 9) for rows in parts]
    outputs, targets, trainer = given_to_a_metric(batches, lambda rows: form(rows.tolist()))
    predicted = trainer.predict(batches, lambda rows: form(rows.tolist()))
    assert repr(outputs) == repr(targets) == repr(predicted) == repr(form(list(range(6))))


def test_padding_of_two_lengths_values_for_a_batch_and_reused_memory():
    def batches(memory):
        for width in (1, 2):
            yield torch.ones(2, width), {"y": memory.fill_(width), "source": f"file {width}"}

    outputs, targets, _ = given_to_a_metric(batches(torch.zeros(2)), lambda inputs: inputs)
    assert [len(row) for row in outputs] == [1, 1, 2, 2]
    assert (targets["y"].tolist(), targets["source"]) == ([1, 1, 2, 2], ["file 1", "file 2"])


@pytest.mark.parametrize(
    ("name", "loss", "width"),
    [
        ("logloss", nn.BCEWithLogitsLoss(), 1),
        ("logloss", functional.cross_entropy, 2),
        ("mlogloss", nn.CrossEntropyLoss(), 3),
    ],
)
def test_a_metric_of_probabilities_takes_logits_if_the_loss_does(name, loss, width):
    ((inputs, sums),), trainer = make_batches(8), make_trainer(nn.Linear(4, width))
    batches = [(inputs, (sums > 0).float() if width == 1 else (sums[:, 0] > 0).long())]
    trainer.set_loss(loss)
    trainer.add_metric(name)
    trainer.train(1, list, val_fn=batches.copy)
    assert trainer.metrics.metrics[name] == pytest.approx(trainer.metrics.val_losses, rel=1e-5)
    trainer.set_loss(lambda outputs, targets: loss(outputs, targets))
    with pytest.raises(gw.GradwoodError, match="logits"):
        trainer.train(1, list, lambda x: x[:, :width] - 9, val_fn=batches.copy)


def test_targets_in_pandas_columns_and_ranges_are_joined():
    series = pytest.importorskip("pandas").Series
    parts = [{"text": series(["a", "b"]), "row": range(start, start + 2)} for start in (0, 2)]
    merged = joined(parts, [2, 2])
    assert ([*merged["text"]], [*merged["row"]]) == (["a", "b", "a", "b"], [0, 1, 2, 3])
