import math
import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import pairwise

import numpy as np
import pytest

from gradwood.metrics import Labels, get_metric
from gradwood.metrics.sums import block_sum, sums_by
from gradwood.runtime.workers import Workers


class ThreadWorkers(Workers):
    def __init__(self, rank, mail):
        self.rank, self.size, self._mail = rank, len(mail), mail

    def gather(self, value):
        for box in self._mail[self.rank]:
            box.put(value)
        return [boxes[self.rank].get(timeout=100) for boxes in self._mail]

    def add_up(self, integers):
        integers[...] = sum(self.gather(integers.copy()))


@pytest.fixture(autouse=True)
def threads_as_separate_as_processes(monkeypatch):
    """Before Python 3.12, a cached property has one lock for all instances."""
    for member in vars(Labels).values():
        if hasattr(member, "lock"):
            monkeypatch.setattr(member, "lock", nullcontext())


def on_workers(job, ends):
    """Return job(workers, rows) for the rows between each pair of ends."""
    shares = [slice(*pair) for pair in pairwise(ends)]
    mail = [[queue.Queue() for _ in shares] for _ in shares]
    with ThreadPoolExecutor(len(shares)) as pool:
        return list(pool.map(job, [ThreadWorkers(k, mail) for k in range(len(shares))], shares))


def divisions(rng, rows):
    yield [0, 0, 1, 1024, 1025, 3072, rows, rows]
    for _ in range(5):
        yield [0, *np.sort(rng.integers(0, rng.choice([3000, rows]), 4)).tolist(), rows]


@pytest.mark.parametrize("rows", [4096, 70_001])
def test_sums_have_the_same_bits_however_the_rows_are_divided(rows):
    rng = np.random.default_rng(rows)
    values, weights = np.float32(rng.normal(size=(2, rows)) * 10 ** rng.uniform(-8, 8, (2, rows)))
    weights, groups = abs(weights), rng.integers(0, 5, rows)

    def job(workers, own):
        labels = Labels(values[own], weights[own]).among(workers)
        return (
            block_sum(values[own], workers, weights[own]),
            get_metric("rmse")(weights[own], labels),
            *sums_by(groups[own], values[own], 6, workers),
        )

    expected = job(Workers(), slice(None))
    exact = [math.fsum(values[groups == group].tolist()) for group in range(6)]
    np.testing.assert_allclose(expected[2:], exact, rtol=1e-14)
    assert expected[0] == pytest.approx(math.fsum(np.float64(values) * weights), rel=1e-12)
    for ends in divisions(rng, rows):
        assert set(on_workers(job, ends)) == {expected}


@pytest.mark.parametrize(
    ("first", "last", "total"),
    [(np.inf, 1, np.inf), (np.inf, -np.inf, np.nan), (1, np.nan, np.nan)],
)
def test_a_sum_that_is_not_finite_is_so_on_every_worker(first, last, total):
    values = np.r_[first, np.ones(5000), last]
    sums = on_workers(lambda workers, own: block_sum(values[own], workers), [0, 2500, 5002])
    np.testing.assert_array_equal([block_sum(values), *sums], [total] * 3)


@pytest.mark.parametrize("name", ["ndcg", "auc", "logloss"])
def test_one_workers_nan_makes_every_workers_score_nan(name):
    predictions = np.r_[np.full(7, 0.5), np.nan]

    def job(workers, own):
        labels = Labels(np.arange(4) % 2, groups=np.array([0, 4])).among(workers)
        return get_metric(name)(predictions[own], labels)

    assert np.isnan(on_workers(job, [0, 4, 8])).all()
