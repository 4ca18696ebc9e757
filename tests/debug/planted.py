"""A model that makes a NaN of example 2 at step 300. Run as a script, it replays a saved step."""

import sys

import torch
from torch import nn

import gradwood as gw

STEP, EXAMPLE = 300, 2


class Planted(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))

    def forward(self, x, width, labels):
        outputs = self.body(x)
        spread = (width * outputs.sigmoid()).log()  # culprit
        return {"loss": (outputs + spread - labels).square().mean()}


def rows():
    """One for each example of 310 batches of 4."""
    x, width = torch.randn(1240, 3, generator=torch.Generator().manual_seed(0)), torch.ones(1240, 1)
    width[4 * STEP + EXAMPLE] = -1
    return [{"x": a, "width": b, "labels": a[:1]} for a, b in zip(x, width, strict=True)]


def summary(blame):
    """The statistics depend on the weights, the buffers and dropout's draws."""
    place = blame.source, blame.lineno, blame.operation, blame.iteration, blame.examples
    return repr((*place, blame.inputs[0].statistics()))


def check(error, step_fn):
    """Check the blame, and that a fresh model's replay of the saved step gives the same."""
    blame = error.blame
    assert blame.source.endswith("# culprit")
    assert (blame.iteration, blame.examples) == (STEP, (EXAMPLE,))
    assert summary(gw.debug.replay(error.path, step_fn)) == summary(blame)


if __name__ == "__main__":
    model = Planted().eval()
    for path in sys.argv[1:]:
        print(summary(gw.debug.replay(path, lambda batch: model(**batch))))
