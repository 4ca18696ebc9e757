"""A table with everything that binning could get wrong when its rows are divided."""

import numpy as np

from gradwood import xgb
from gradwood.matrix.batches import Batches
from gradwood.matrix.forms import to_sparse

TYPES = ["q", "q", "q", "q", "c", "c", "q", "q", "q"]
CATEGORICAL = np.array(TYPES) == "c"
SAMPLING = {"subsample": 0.7, "colsample_bynode": 0.7, "max_depth": 5, "max_bin": 16, "seed": 3}


def table(n_rows=3000, seed=0):
    """Return x, y and weights. With max_bin=16, a sample of 1,024 rows is enough."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n_rows, len(TYPES))).astype(np.float32)
    x[:, 1] = np.linspace(-5, 5, n_rows)  # every part has its own range
    x[:, 2] = rng.integers(2, size=n_rows)  # bundled with the next, and missing only at the end
    x[:, 3] = rng.integers(2, size=n_rows) * 2
    x[:, 4] = rng.integers(5, size=n_rows)
    x[:, 5] = rng.integers(300, size=n_rows)  # too many for a byte
    x[:, 7] = np.nan
    x[n_rows // 20 :, 8] = np.nan  # sparse overall, but not in the first part
    x[rng.random(n_rows) < 0.2, 0] = np.nan
    x[rng.random(n_rows) < 0.3, 6] = np.nan
    x[-2, 2], x[7, 3], x[-1, 4] = np.nan, 1, 9  # rare ones
    y = np.nan_to_num(x[:, 0], nan=3) + np.sin(x[:, 1]) + x[:, 4] % 2 + x[:, 5] % 7 / 5 + x[:, 3]
    y += np.nan_to_num(x[:, 8]) + np.isnan(x[:, 6])
    weights = rng.integers(4, size=n_rows) * rng.random(n_rows)
    return x, y.astype(np.float32), weights.astype(np.float32)


def in_form(x, sparse):
    return to_sparse(x) if sparse else np.ascontiguousarray(x)


def batched(x, size, sparse=False):
    def read():
        return (in_form(x[at : at + size], sparse) for at in range(0, len(x), size))

    return Batches(x.shape, read, sparse)


class Feed(xgb.DataIter):
    """Gives each of `batches`, which are arguments for `input_data`."""

    def __init__(self, batches, **options):
        super().__init__(**options)
        self.batches, self.passes = list(batches), 0

    def reset(self):
        self.left = iter(self.batches)

    def next(self, input_data):
        batch = next(self.left, None)
        if batch is not None:
            input_data(**batch)
        self.passes += batch is None
        return batch is not None
