import numpy as np
import pytest

from gradwood.runtime.kernels import exp_log
from gradwood.runtime.kernels.templates import formula, specialise


def each(values, out):
    for i in range(values.size):
        out[i] = formula(values[i])


def inputs(dtype):
    """Every magnitude, the range where exp is finite, the neighbours of 1, and the edges."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    any_bits = np.frombuffer(rng.bytes(400_000), dtype)
    reach = 1.2 * np.log(limits.max)
    edges = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, limits.max, limits.smallest_subnormal]
    parts = [rng.uniform(-reach, reach, 50_000), rng.uniform(0.5, 2, 50_000), edges]
    return np.concatenate([any_bits[np.isfinite(any_bits)], *parts], dtype=dtype)


@pytest.mark.parametrize(
    ("name", "dtype", "exact", "last_places"),
    [
        ("exp32", np.float32, np.exp, 2),
        ("log32", np.float32, np.log, 2),
        ("exp64", np.float64, np.exp, 2),
        ("log64", np.float64, np.log, 2),
        ("log1p64", np.float64, np.log1p, 3),
        ("softplus64", np.float64, lambda x: np.logaddexp(0, x), 4),
        ("expm1_64", np.float64, np.expm1, 500),
    ],
)
def test_agrees_with_numpy(name, dtype, exact, last_places):
    values = inputs(dtype)
    found = np.empty_like(values)

    specialise(each, getattr(exp_log, name))(values, found)

    with np.errstate(all="ignore"):
        expected = exact(values.astype(np.float64)).astype(dtype)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(found[~finite], expected[~finite])
    np.testing.assert_array_max_ulp(found[finite], expected[finite], last_places)


@pytest.mark.parametrize("name", ["exp32", "log32"])
def test_compiled_bits_are_those_of_plain_arithmetic(name):
    """The interpreter rounds every operation, so a fused or reordered one would show."""
    function = getattr(exp_log, name)
    values = np.random.default_rng(1).uniform(0.01, 20, 2000).astype(np.float32)
    found = np.empty_like(values)

    specialise(each, function)(values, found)

    np.testing.assert_array_equal(found, [function.py_func(value) for value in values])
