"""The all-reduce after each phase: one call, on integers, so that its order leaves no trace.

Afterwards every workspace holds what one process's would on all the rows.
"""

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.workers import Workers
from gradwood.trees.grow.phases import schedule
from gradwood.trees.grow.phases.state import NONE, Workspace


def all_reduce(w: Workspace, phase: int, workers: Workers) -> None:
    """Complete the phase that just ended with the other workers' part of it."""
    if phase == schedule.INIT_ROOT:
        _reduce_exponents(w, workers)
    elif phase == schedule.HISTOGRAM:
        _reduce_histograms(w, workers)
    elif phase == schedule.PARTITION:
        _reduce_row_counts(w, workers)


def _reduce_exponents(w: Workspace, workers: Workers) -> None:
    """A maximum doesn't add up, so each worker fills a row of its own."""
    exponents = w.rows.exponents
    by_worker = np.zeros((workers.size, *exponents.shape[1:]), np.int64)
    _merge(exponents, by_worker[workers.rank])
    workers.add_up(by_worker)
    exponents[1:] = 0
    _merge(by_worker, exponents[0])


def _merge(parts: Array, out: Array) -> None:
    out[..., 0], out[..., 1:] = parts[..., 0].max(axis=0), parts[..., 1:].sum(axis=0)


def _reduce_histograms(w: Workspace, workers: Workers) -> None:
    """Only built histograms are sent: their siblings' follow by subtraction."""
    batch, n_bins = w.batch, len(w.cells.edges)
    slots = w.nodes.states["slot"][batch.jobs["built"][: w.state["n_jobs"][0]]].tolist()
    if not slots:
        return
    for task, job in enumerate(batch.spare_jobs.tolist()):
        if job != NONE:
            batch.histograms[slots[job]] += batch.histograms[len(batch.free_slots) + task]
    batch.spare_jobs[:] = NONE
    # The bundles' cells lie between the features' bins and the total, and are not needed again.
    sums = np.empty((len(slots), batch.histograms.shape[1], n_bins + 1, 2), np.int64)
    pairs = [(sent, batch.histograms[slot]) for sent, slot in zip(sums, slots, strict=True)]
    for sent, local in pairs:
        sent[:, :-1], sent[:, -1] = local[:, :n_bins], local[:, -1]
    workers.add_up(sums)
    for sent, local in pairs:
        local[:, :n_bins], local[:, -1] = sent[:, :-1], sent[:, -1]


def _reduce_row_counts(w: Workspace, workers: Workers) -> None:
    """Every worker must build the same one of two siblings: the smaller over all workers."""
    new = slice(w.state["first_new"][0], w.state["n_nodes"][0])
    ends = w.rows.spans[::2, new].sum(axis=0, dtype=np.int64)
    counts = ends[:, 1] - ends[:, 0]
    workers.add_up(counts)
    w.nodes.states["all_rows"][new] = counts
