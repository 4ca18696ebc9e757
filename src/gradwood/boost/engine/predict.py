"""The seven types of prediction, for any form of matrix, in the shapes that a Learner returns."""

import warnings
from collections.abc import Callable
from enum import IntEnum

import numpy as np

from gradwood.boost.data.batches import BatchedRows, add_to_batches
from gradwood.boost.model.model import BoostedModel
from gradwood.boost.model.tree_ensemble import ALL_TREES, TreeEnsemble
from gradwood.boost.objectives.base import Objective
from gradwood.boost.predictor import Predictor
from gradwood.matrix.forms import Matrix, blocks, to_host
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.cuda import OnDevice


class PredictionType(IntEnum):
    """What to predict. Contributions are SHAP values, with the bias last."""

    VALUE = 0
    MARGIN = 1
    CONTRIBUTION = 2
    APPROX_CONTRIBUTION = 3
    INTERACTION = 4
    APPROX_INTERACTION = 5
    LEAF = 6


VALUE, MARGIN, LEAF = PredictionType.VALUE, PredictionType.MARGIN, PredictionType.LEAF
SUMS = (VALUE, MARGIN)
_APPROXIMATE = (PredictionType.APPROX_CONTRIBUTION, PredictionType.APPROX_INTERACTION)
_PAIRWISE = (PredictionType.INTERACTION, PredictionType.APPROX_INTERACTION)

_COPIED = "The data is on a GPU, and is copied to the CPU. Set device='cuda' to predict there."


def predict(
    predictor: Predictor,
    x: Matrix | BatchedRows,
    start: Array | None,
    kind: int,
    begin: int,
    end: int,
    strict_shape: bool,
    threads: int,
) -> Array:
    """Predict on the CPU from rounds [begin, end), for a matrix that has the model's columns."""
    model = predictor.model
    span = model.body.tree_range(begin, end) if begin or end else ALL_TREES
    if not isinstance(x, np.ndarray):  # asked first, for the sake of a single row
        if isinstance(x, OnDevice):
            x = to_host(x)
            warnings.warn(_COPIED, UserWarning, stacklevel=3)
        elif isinstance(x, BatchedRows):
            if kind not in SUMS or not isinstance(model.body, TreeEnsemble):
                request = kind, begin, end, strict_shape, threads
                return by_block(predict, predictor, x, start, *request)
            margin = predictor.starting_margins(start, x.shape[0])
            add_to_batches(model.body, x, margin, span, None, threads)
            return finish(margin, predictor.objective, kind, strict_shape, threads)
    if kind in SUMS:
        margin = predictor.margins(x, threads, start, span)
        return finish(margin, predictor.objective, kind, strict_shape, threads)
    if kind == LEAF:
        leaves = predictor.leaves(x, threads, span).astype(np.float32)
        if strict_shape:
            return _by_round(leaves, model, (end or model.n_rounds) - begin)
        return leaves[:, 0] if leaves.shape[1] == 1 else leaves
    if kind not in (*_APPROXIMATE, *_PAIRWISE, PredictionType.CONTRIBUTION):
        raise GradwoodError(f"Unknown prediction type {kind!r}. Use a gradwood.PredictionType.")
    values = predictor.contributions(
        x, threads, start, span, kind in _APPROXIMATE, kind in _PAIRWISE
    )
    return values if strict_shape or values.shape[1] > 1 else values[:, 0]


def by_block(
    predict: Callable[..., Array],
    predictor: Predictor,
    x: BatchedRows,
    start: Array | None,
    *request: int,
) -> Array:
    """Call a back end's `predict` on each block of the source."""
    margin = predictor.starting_margins(start, x.shape[0])
    with x.lock:
        parts = blocks(x if x.shape[0] else np.empty(x.shape, np.float32))
        return np.concatenate([predict(predictor, x, margin[rows], *request) for rows, x in parts])


def finish(margin: Array, objective: Objective, kind: int, strict: bool, threads: int) -> Array:
    """Turn (n_rows, n_outputs) margins, which it may return, into values or margins."""
    if kind == VALUE:
        margin = objective.transform(margin, threads)
    return margin if strict or margin.shape[1] > 1 else margin.ravel()


def _by_round(leaves: Array, model: BoostedModel, rounds: int) -> Array:
    shape = len(leaves), rounds, model.n_outputs, model.tree_body.n_parallel
    if leaves.shape[1] != np.prod(shape[1:]):
        raise GradwoodError(
            "strict_shape needs the same number of trees for each output in each round, which "
            "a model with vector leaf trees doesn't have. Predict its leaves without strict_shape."
        )
    return leaves.reshape(shape)
