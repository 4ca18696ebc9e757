"""Array types, and the one form in which arrays reach kernels."""

from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]


def read_only(values: npt.ArrayLike, dtype: npt.DTypeLike) -> Array:
    """Return a contiguous, read-only view, copying only if the type or layout differs.

    Numba compiles again for each mix of type, layout and write flag, so users' arrays pass here.
    """
    view = np.require(values, dtype, ("C", "A", "E")).view()
    view.flags.writeable = False
    return view
