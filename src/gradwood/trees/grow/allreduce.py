"""What workers tell each other between phases: integers that add up, in one call for each.

Afterwards every workspace holds what one process's would on all the rows, so all go on alike.
"""

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.workers import Workers
from gradwood.trees.grow.state import FILL, NONE, PARTITION, SURVEY, Workspace


def exchange(w: Workspace, phase: int, workers: Workers) -> None:
    """Complete the phase that just ended with the other workers' part of it."""
    if phase == SURVEY:
        _share_survey(w, workers)
    elif phase == FILL:
        _add_histograms(w, workers)
    elif phase == PARTITION:
        _count_rows(w, workers)


def _share_survey(w: Workspace, workers: Workers) -> None:
    """A greatest value doesn't add up, so each worker fills a row of its own."""
    survey = w.rows.survey
    everyone = np.zeros((workers.size, *survey.shape[1:]), np.int64)
    _merge(survey, everyone[workers.rank])
    workers.add_up(everyone)
    survey[1:] = 0
    _merge(everyone, survey[0])


def _merge(surveys: Array, out: Array) -> None:
    out[..., 0], out[..., 1:] = surveys[..., 0].max(axis=0), surveys[..., 1:].sum(axis=0)


def _add_histograms(w: Workspace, workers: Workers) -> None:
    """Only those that were counted travel: their siblings' follow by subtraction."""
    batch, n_bins = w.batch, len(w.cells.edges)
    slots = w.nodes.notes["slot"][batch.jobs["built"][: w.state["n_jobs"][0]]].tolist()
    if not slots:
        return
    for task, job in enumerate(batch.spare_jobs.tolist()):
        if job != NONE:
            batch.histograms[slots[job]] += batch.histograms[len(batch.free_slots) + task]
    batch.spare_jobs[:] = NONE
    # The bundles' cells lie between the features' bins and the total, and are done with.
    sums = np.empty((len(slots), len(w.rows.scales), n_bins + 1, 2), np.int64)
    pairs = [(parcel, batch.histograms[slot]) for parcel, slot in zip(sums, slots, strict=True)]
    for parcel, own in pairs:
        parcel[:, :-1], parcel[:, -1] = own[:, :n_bins], own[:, -1]
    workers.add_up(sums)
    for parcel, own in pairs:
        own[:, :n_bins], own[:, -1] = parcel[:, :-1], parcel[:, -1]


def _count_rows(w: Workspace, workers: Workers) -> None:
    """All must count the same one of two siblings, which is the smaller over all workers."""
    new = slice(w.state["first_new"][0], w.state["n_nodes"][0])
    ends = w.rows.spans[::2, new].sum(axis=0, dtype=np.int64)
    counts = ends[:, 1] - ends[:, 0]
    workers.add_up(counts)
    w.nodes.notes["all_rows"][new] = counts
