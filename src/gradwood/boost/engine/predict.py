"""The seven kinds of prediction, in XGBoost's shapes."""

import warnings
from enum import IntEnum

import numpy as np

from gradwood.boost.data.batches import BatchedRows, add_to_batches
from gradwood.boost.engine import gblinear
from gradwood.boost.engine.ensemble import Ensemble
from gradwood.boost.model.model import ModelData
from gradwood.boost.model.slicing import LayerRangeError
from gradwood.boost.params.resolved import Configuration
from gradwood.matrix.batches import Batches
from gradwood.matrix.forms import Matrix, blocks, to_host
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.cuda import OnDevice, require_gpu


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

_NO_KERNEL = "Leaves and SHAP values are computed on the CPU, even with device='cuda'."
_COPIED = "The data is on a GPU, and is copied to the CPU. Set device='cuda' to predict there."


def tree_range(model: ModelData, begin: int, end: int) -> tuple[int, int | None]:
    """Return the trees of rounds [begin, end), where an end of 0 means all."""
    rounds = model.n_rounds
    if not 0 <= begin <= (end or rounds) <= rounds:
        raise LayerRangeError(begin, end, rounds)
    if model.linear_weights is None:
        return model.round_bounds[begin], model.round_bounds[end or rounds]
    only_latest = "gblinear keeps only its latest weights, so it can't select rounds."
    if begin:
        raise GradwoodError(only_latest)
    if 0 < end < rounds:  # scripts pass the best iteration whatever the booster
        warnings.warn(f"{only_latest} It predicts with all {rounds}.", UserWarning, stacklevel=4)
    return 0, None


def predict(
    ensemble: Ensemble,
    configuration: Configuration,
    x: Matrix | Batches,
    own_margin: Array | None,
    kind: int,
    begin: int,
    end: int,
    strict_shape: bool,
) -> Array:
    """Predict for a matrix that has the model's columns, from rounds [begin, end)."""
    model, threads = ensemble.model, configuration.threads
    first, last = tree_range(model, begin, end) if begin or end else (0, None)
    if isinstance(x, Batches):
        margin = ensemble.starting_margins(own_margin, x.shape[0])
        assert isinstance(x, BatchedRows)
        # A GPU takes the blocks one by one, unless bins stand in for a source that may be gone.
        on_cpu = not configuration.on_gpu or x.bins_for(model.trees[first:last], None, threads)
        if kind in SUMS and model.linear_weights is None and on_cpu:
            add_to_batches(model, x, margin, (first, last), None, threads)
            return finish(margin, configuration, kind, strict_shape)
        request = kind, begin, end, strict_shape
        with x.lock:
            parts = blocks(x if x.shape[0] else np.empty(x.shape, np.float32))
            return np.concatenate(
                [predict(ensemble, configuration, x, margin[rows], *request) for rows, x in parts]
            )
    if configuration.on_gpu or isinstance(x, OnDevice):
        require_gpu()
        if kind in SUMS and configuration.on_gpu:
            from gradwood.boost.engine import cuda

            trees, transformed = (first, last), kind == VALUE
            return cuda.predict(
                ensemble, configuration, x, own_margin, trees, transformed, strict_shape
            )
        x = to_host(x)
        warnings.warn(_NO_KERNEL if configuration.on_gpu else _COPIED, UserWarning, stacklevel=3)
    margin = ensemble.starting_margins(own_margin, x.shape[0])
    if kind in SUMS:
        if model.linear_weights is None:
            ensemble.forest().add_margins(x, margin, first, last, threads)
        else:
            gblinear.add_margins(model.linear_weights, x, margin, threads)
        return finish(margin, configuration, kind, strict_shape)
    if kind == LEAF:
        if model.linear_weights is not None:
            raise GradwoodError("gblinear has no leaves to predict. Use a tree booster.")
        leaves = ensemble.forest().leaves(x, first, last, threads).astype(np.float32)
        if strict_shape:
            return _by_round(leaves, model, (end or model.n_rounds) - begin)
        return leaves[:, 0] if leaves.shape[1] == 1 else leaves
    if kind not in (*_APPROXIMATE, *_PAIRWISE, PredictionType.CONTRIBUTION):
        raise GradwoodError(f"Unknown prediction type {kind!r}. Use a gradwood.PredictionType.")
    values = _explain(ensemble, x, kind, first, last, threads)
    (values[..., -1, -1] if kind in _PAIRWISE else values[..., -1])[...] += margin
    return values if strict_shape or values.shape[1] > 1 else values[:, 0]


def finish(margin: Array, configuration: Configuration, kind: int, strict_shape: bool) -> Array:
    """Turn (n_rows, n_outputs) margins, which it may return, into values or margins."""
    if kind == VALUE:
        margin = configuration.objective.transform(margin, configuration.threads)
    return margin if strict_shape or margin.shape[1] > 1 else margin.ravel()


def _explain(
    ensemble: Ensemble, x: Matrix, kind: int, first: int, last: int | None, threads: int
) -> Array:
    weights = ensemble.model.linear_weights
    if weights is None:
        forest = ensemble.forest()
        explain = forest.interactions if kind in _PAIRWISE else forest.contributions
        return explain(x, first, last, threads, approximate=kind in _APPROXIMATE)
    values = gblinear.contributions(weights, x)
    if kind not in _PAIRWISE:
        return values
    pairs = np.zeros((*values.shape, len(weights)), np.float32)
    diagonal = np.arange(len(weights))
    pairs[..., diagonal, diagonal] = values
    return pairs


def _by_round(leaves: Array, model: ModelData, rounds: int) -> Array:
    shape = len(leaves), rounds, model.n_outputs, model.n_parallel_trees
    if leaves.shape[1] != np.prod(shape[1:]):
        raise GradwoodError(
            "strict_shape needs the same number of trees for each output in each round, which "
            "a model with vector leaf trees doesn't have. Predict its leaves without strict_shape."
        )
    return leaves.reshape(shape)
