"""Check that a round's gradients are finite, and scale them for sums in integers."""

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels.intrinsics import flat
from gradwood.runtime.kernels.jit import kernel
from gradwood.runtime.threads import run_over_range
from gradwood.runtime.workers import Workers
from gradwood.trees.grow.phases.quantize import NOT_FINITE, scan_exponents, sum_bits

_GRAIN = 100_000  # gradients that are worth a thread


class GradientError(GradwoodError):
    """A gradient is not finite. Every worker raises it, whichever has the row."""


def finite_scales(gradients: Array, workers: Workers, threads: int) -> Array:
    """Return the (width, 2) scales for summing gradients as integers, if they are all finite."""
    width, n_rows, _ = gradients.shape

    def scan(start: int, stop: int) -> Array:
        exponents = np.zeros((width, 2, 3), np.int64)
        _scan_outputs(gradients.view(np.uint64), exponents, start, stop)
        return exponents[..., 0]  # the largest, which no number of rows can overflow

    parts = run_over_range(scan, n_rows, threads, _GRAIN // width + 1)
    by_worker, counts = zip(*workers.gather((np.max(parts, axis=0), n_rows)), strict=True)
    exponents = np.max(by_worker, axis=0)
    if exponents.max() < NOT_FINITE:
        return np.ldexp(1.0, sum_bits(sum(counts)) + 126 - exponents)
    bad = np.flatnonzero(~np.isfinite(gradients).all(axis=(0, 2)))
    first_row, all_rows = workers.place(n_rows)
    n_bad, firsts = zip(*workers.gather((len(bad), bad[:1] + first_row)), strict=True)
    raise GradientError(
        f"The gradient or hessian is not finite in {sum(n_bad)} of {all_rows} rows "
        f"(first at row {np.concatenate(firsts)[0]}). Check the objective, and rescale "
        "labels or weights that are near the float32 limit."
    )


@kernel
def _scan_outputs(gradients: Array, out: Array, start: int, stop: int) -> None:
    for k in range(len(gradients)):
        scan_exponents(flat(gradients[k])[start:stop], out[k])
