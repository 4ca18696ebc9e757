import numpy as np
import pytest

from gradwood.runtime.counter_rng import key_for
from gradwood.runtime.workers import Workers
from gradwood.trees.grow.gradient_sampling import sample_by_gradient


@pytest.mark.parametrize("share", [0.05, 0.5, 0.95])
def test_chances_follow_the_size_of_the_gradient_up_to_certainty(share):
    rng = np.random.default_rng(0)
    gradients = np.ones((1, 100_000, 2), np.float32)
    gradients[0, :, 0] = rng.standard_t(2, 100_000)
    sizes, low, high = np.hypot(gradients[0, :, 0], 0.1**0.5), 0, 1e3
    for _ in range(50):  # the size from which a row is certain to be kept
        limit = (low + high) / 2
        low, high = (limit, high) if np.minimum(sizes / limit, 1).mean() > share else (low, limit)

    sample_by_gradient(gradients, gradients, share, key_for(0), Workers())

    factors = gradients[0, :, 1]
    kept = factors > 0
    assert kept.mean() == pytest.approx(share, abs=0.005)
    np.testing.assert_allclose(factors[kept], np.maximum(limit / sizes[kept], 1), rtol=0.01)


def test_gradients_that_are_all_zero_stay_so():
    gradients = np.zeros((2, 10, 2), np.float32)
    sample_by_gradient(gradients, gradients, 0.5, key_for(0), Workers())
    assert not gradients.any()
