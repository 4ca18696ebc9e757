import numba
import numpy as np
import pytest

from gradwood.runtime.kernels.vectors import count, gather, load, look_up, store, where


@numba.njit
def look_up_both_ways(table, codes, out):
    """With AVX2, 32 lanes take its shuffle; 16 take the form that other processors use."""
    store(out, 0, look_up(load(table, 0, 16), load(codes, 0, 32)))
    store(out, 32, look_up(load(table, 0, 16), load(codes, 32, 16) >> 4))


def test_look_up_matches_indexing():
    table, codes = np.split(np.random.default_rng(0).integers(-128, 128, 64, np.int8), [16])
    out = np.zeros(48, np.int8)
    look_up_both_ways(table, codes, out)
    np.testing.assert_array_equal(out, table[np.r_[codes[:32], codes[32:] >> 4] & 15])


@numba.njit(boundscheck=True)
def scale_the_low(table, codes, start, out):
    values = gather(table, 1, codes, 0, 4)
    store(out, start, where(values <= 0.0, values * 2.0, 7.0))
    return count(values != values)


def test_lanes_follow_numpy_and_bounds_are_checked():
    table, out = np.arange(-2, 255, dtype=np.float32), np.zeros(5, np.float32)
    table[-1] = np.nan
    codes = np.int8([0, -1, 1, 9])
    assert scale_the_low(table, codes, 1, out) == 1
    assert out.tolist() == [0, -2, 7, 0, 7]
    with pytest.raises(IndexError):
        scale_the_low(table, codes, 2, out)
    with pytest.raises(IndexError):
        scale_the_low(table[:-1], codes, 0, out)
