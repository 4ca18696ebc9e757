"""Every form of matrix gives the answers that NumPy gives for the same cells."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gradwood.boost.data.batches import BatchedRows
from gradwood.matrix import forms, row_view
from gradwood.matrix.batches import Batches
from gradwood.matrix.checksum import checksum_of
from gradwood.matrix.row_view import RowView
from gradwood.matrix.sparse import SparseRows


def compressed(x):
    rows, columns = np.nonzero(~np.isnan(x))
    starts = np.searchsorted(rows, np.arange(len(x) + 1))
    return SparseRows(starts, columns.astype(np.int32), x[rows, columns], x.shape)


def cells(x):
    if isinstance(x, np.ndarray):
        return x
    dense = np.full(x.shape, np.nan, np.float32)
    for row in range(x.shape[0]):
        entries = slice(x.starts[row], x.starts[row + 1])
        dense[row, x.columns[entries]] = x.values[entries]
    return dense


def batched(x, convert, kind=Batches):
    return kind(x.shape, lambda: map(convert, np.array_split(x, 4)), convert is compressed)


FORMS = {
    "dense by rows": np.ascontiguousarray,
    "dense by columns": np.asfortranarray,
    "sparse": compressed,
    "dense batches": lambda x: batched(x, np.array),
    "sparse batches": lambda x: batched(x, compressed),
    "dense engine batches": lambda x: batched(x, np.array, BatchedRows),
    "dense view": RowView.of,
    "sparse view": lambda x: RowView.of(compressed(x[::-1])).select(np.arange(len(x))[::-1]),
}


@pytest.mark.parametrize("n_rows", [0, 1, 3, 61])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_agrees_with_numpy(name, n_rows, monkeypatch):
    monkeypatch.setattr(row_view, "_BLOCK_CELLS", 40)
    rng = np.random.default_rng(n_rows)
    expected = rng.integers(-2, 3, (n_rows, 5)).astype(np.float32)  # zeros are values too
    expected[rng.random(expected.shape) < 0.4] = expected[2:3] = expected[:, 3] = np.nan
    x, sparse = FORMS[name](expected), name.startswith("sparse")

    assert x.shape == expected.shape and forms.is_sparse(x) == sparse
    covered = []
    for span, block in forms.blocks(x):
        assert isinstance(block, SparseRows) == sparse
        assert_array_equal(cells(block), expected[span])
        covered += range(span.start, span.stop)
    assert covered == list(range(n_rows))
    for rows in np.arange(0), rng.integers(max(n_rows, 1), size=2 * n_rows):
        assert_array_equal(cells(forms.take_rows(x, rows)), expected[rows])
    for index in range(5):
        assert_array_equal(forms.feature_values(x, index), expected[:, index])
    assert isinstance(forms.to_host(x), SparseRows if sparse else np.ndarray)
    assert_array_equal(cells(forms.to_host(x)), expected)
    assert_array_equal(forms.to_dense(x), expected, strict=True)
    np.testing.assert_equal(forms.to_sparse(x), compressed(expected))
    assert_array_equal(cells(forms.concatenate([x, expected])), np.vstack([expected, expected]))
    assert checksum_of(x) == checksum_of(expected)
    assert (checksum_of(x) == checksum_of(expected + 1)) == np.isnan(expected).all()
