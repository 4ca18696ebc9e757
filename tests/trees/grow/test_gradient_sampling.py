import numpy as np
import pytest

from gradwood.runtime.counter_rng import key_for
from gradwood.runtime.workers import Workers
from gradwood.trees.grow.gradient_sampling import sampled_by_gradient
from gradwood.trees.grow.gradient_scales import GradientError


@pytest.mark.parametrize("share", [0.05, 0.5, 0.95])
def test_chances_follow_the_size_of_the_gradient_up_to_certainty(share):
    rng = np.random.default_rng(0)
    gradients = np.ones((1, 100_000, 2), np.float32)
    gradients[0, :, 0] = rng.standard_t(2, 100_000)
    sizes, low, high = np.hypot(gradients[0, :, 0], 0.1**0.5), 0, 1e3
    for _ in range(50):  # the size from which a row is certain to be kept
        limit = (low + high) / 2
        low, high = (limit, high) if np.minimum(sizes / limit, 1).mean() > share else (low, limit)

    marks = np.empty(100_000, np.uint32)
    with sampled_by_gradient(gradients, marks, share, key_for(0), Workers()):
        factors, kept = gradients[0, :, 1].copy(), marks > 0

    assert kept.mean() == pytest.approx(share, abs=0.005)
    np.testing.assert_allclose(factors[kept], np.maximum(limit / sizes[kept], 1), rtol=0.01)


def test_gradients_that_are_all_zero_stay_so():
    gradients = np.zeros((2, 10, 2), np.float32)
    with sampled_by_gradient(gradients, np.empty(10, np.uint32), 0.5, key_for(0), Workers()):
        assert not gradients.any()


@pytest.mark.parametrize("threads", [1, 3])
def test_the_gradients_are_put_back_even_after_an_error(threads):
    gradients = np.random.default_rng(0).standard_t(2, (3, 100_000, 2)).astype(np.float32)
    before, marks = gradients.copy(), np.empty(100_000, np.uint32)
    with (
        pytest.raises(KeyError),
        sampled_by_gradient(gradients, marks, 0.2, key_for(0), Workers(), threads),
    ):
        changed = (gradients != before).any(axis=(0, 2))
        assert changed.any() and not changed[marks == 0].any()
        raise KeyError
    assert gradients.tobytes() == before.tobytes()


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_gradient_that_is_not_finite_is_refused_whether_or_not_it_is_drawn(bad):
    gradients, marks = np.ones((2, 1000, 2), np.float32), np.empty(1000, np.uint32)
    gradients[1, 77, 1] = bad
    with (
        pytest.raises(GradientError, match="first at row 77"),
        sampled_by_gradient(gradients, marks, 0.01, key_for(0), Workers()),
    ):
        pass
