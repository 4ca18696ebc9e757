"""Trains the kind of model that was asked for, and weighs the members of a blend."""

from gradwood.auto.model.blend import Members, blended
from gradwood.auto.train.job import Job
from gradwood.auto.train.trees import train_trees
from gradwood.runtime.arrays import Array

# From the middle outwards, so that among equal scores the evenest blend is taken.
_WEIGHTS = [step / 20 for step in sorted(range(21), key=lambda step: abs(step - 10))]
_TREES_SHARE = 0.5  # of a time limit, at most; the net gets what they leave


def train_members(job: Job) -> tuple[Members, Array, list[str]]:
    """Return the members, their out-of-fold predictions for the held-out rows, and any notes."""
    if job.request.model == "trees":
        trees, of_trees, notes = train_trees(job)
        return Members(trees), of_trees, notes

    from gradwood.auto.train.net import check_job, train_net

    check_job(job)
    if job.request.model == "net":
        net, of_net, notes = train_net(job)
        return Members(None, net, 1.0), of_net, notes
    trees, of_trees, notes = train_trees(job.share_of_time(_TREES_SHARE))
    net, of_net, net_notes = train_net(job)
    best = max if job.constant_score.higher_is_better else min
    weight = best(_WEIGHTS, key=lambda it: job.score(blended(of_trees, of_net, it)).model)
    notes = list(dict.fromkeys(notes + net_notes))
    return Members(trees, net, weight), blended(of_trees, of_net, weight), notes
