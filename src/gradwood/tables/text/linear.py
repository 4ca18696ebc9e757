"""Topics and ridge regression on a matrix of terms.

Neither uses BLAS, whose sums change with the threads.
"""

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for, uniforms
from gradwood.tables.text.vocabulary import TermMatrix

MAX_STEPS = 30
_POWER_STEPS, _TOLERANCE, _NOTHING = 5, 1e-4, 1e-8


def leading_topics(matrix: TermMatrix, width: int) -> Array:
    """Return (n_terms, width): about the first right singular vectors, by subspace iteration."""
    draws = uniforms(key_for("topics"), np.arange(len(matrix.scales) * width))
    topics = (draws - 0.5).astype(np.float32).reshape(-1, width)
    for _ in range(_POWER_STEPS):
        topics = _orthonormal(matrix.transposed_times(matrix.times(topics)))
    return topics


def _orthonormal(columns: Array) -> Array:
    """Gram-Schmidt. A column that the earlier ones already span becomes zero."""
    rows = np.ascontiguousarray(columns.T, np.float64)
    before = np.square(rows).sum(axis=1)
    for index, row in enumerate(rows):
        size = np.square(row).sum()
        row *= size**-0.5 if size > 1e-10 * before[index] else 0
        later = rows[index + 1 :]
        later -= np.einsum("ij,j", later, row)[:, None] * row
    return np.ascontiguousarray(rows.T, np.float32)


def ridge(
    matrix: TermMatrix, weights: Array, sums: Array, penalty: float, steps: int = MAX_STEPS
) -> Array:
    """Solve a ridge regression for each column, by conjugate gradients.

    weights, sums  (texts, width) float32: of each text's rows, and of their weighted targets
    """

    def dots(first: Array, second: Array) -> Array:
        return np.einsum("ij,ij->j", first, second) + np.float32(1e-30)

    residual = matrix.transposed_times(sums)
    solution, direction = np.zeros_like(residual), residual.copy()
    size = first_size = dots(residual, residual)
    for _ in range(steps):
        image = matrix.transposed_times(matrix.times(direction) * weights)
        image += np.float32(penalty) * direction
        # Each column stops by itself, so that none depends on another's labels.
        step = size / dots(direction, image) * (size > _TOLERANCE * first_size + _NOTHING)
        if not step.any():
            break
        solution += step * direction
        residual -= step * image
        before, size = size, dots(residual, residual)
        direction = residual + np.minimum(size / before, 1e3) * (step > 0) * direction
    return solution
