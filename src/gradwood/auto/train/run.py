"""Trains the members of the requested kind of model, and chooses their weights."""

from collections.abc import Callable

from gradwood.auto.model.members.blend import Blend, blended
from gradwood.auto.options.settings import MODELS
from gradwood.auto.train.job import TrainedMember, TrainingJob
from gradwood.auto.train.trees import train_trees
from gradwood.runtime.arrays import Array

# From the middle outwards, so that among equal scores the most even blend is taken.
_WEIGHTS = [step / 20 for step in sorted(range(21), key=lambda step: abs(step - 10))]


def _net_trainer(job: TrainingJob) -> Callable[[TrainingJob], TrainedMember]:
    from gradwood.auto.train import net  # which imports PyTorch

    net.check_job(job)
    return net.train_net


#: For each kind of member: a function that checks the job, and returns the one that trains it.
_TRAINERS = {"trees": lambda _: train_trees, "net": _net_trainer}


def train_blend(job: TrainingJob) -> tuple[Blend, Array, list[str]]:
    """Return the blend, its out-of-fold predictions for the held-out rows, and any notes."""
    trainers = [_TRAINERS[kind](job) for kind in MODELS[job.settings.model]]
    # Each member gets an equal share of the time that those before it have left.
    count = len(trainers)
    trained = [train(job.share_of_time(1 / (count - k))) for k, train in enumerate(trainers)]
    outputs, weights = trained[0].outputs, [1.0]
    best = max if job.constant_score.higher_is_better else min
    for _, added, _ in trained[1:]:
        weight = best(_WEIGHTS, key=lambda w: job.score(blended(outputs, (added, w))).model)
        outputs = blended(outputs, (added, weight))
        weights = [*(earlier * (1 - weight) for earlier in weights), weight]
    notes = dict.fromkeys(note for result in trained for note in result.notes)
    return Blend([result.member for result in trained], weights), outputs, list(notes)
