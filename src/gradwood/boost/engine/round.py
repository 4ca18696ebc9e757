"""One round of boosting, from margins to gradients to a changed model."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradwood.boost.data.convert import to_float32
from gradwood.boost.data.dataset import Dataset
from gradwood.boost.data.dmatrix import DMatrix, dataset_of
from gradwood.boost.data.match_columns import wrong_width
from gradwood.boost.engine import boosters
from gradwood.boost.engine.backend import backend_for
from gradwood.boost.engine.boosters import GradientBooster, RoundUpdate, worker_group
from gradwood.boost.engine.ensemble import Ensemble
from gradwood.boost.model.linear import LinearModel
from gradwood.boost.model.model import BoostedModel
from gradwood.boost.model.tree_ensemble import reachable_nodes
from gradwood.boost.objectives.base import NO_KEY
from gradwood.boost.params.resolved import Configuration
from gradwood.debug.boosting import RoundWatcher, refuse_nonfinite, watch_round
from gradwood.debug.record.blame import NonFiniteError
from gradwood.matrix.forms import is_sparse
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import current
from gradwood.trees.grow.gradient_scales import GradientError
from gradwood.trees.tree import LEAF

#: Takes margins, as (n_rows,) or (n_rows, n_outputs), and returns gradients and hessians.
CustomObjective = Callable[[Array, DMatrix], tuple[Any, Any]]


class SplitGradients(NamedTuple):
    """What a custom objective returns to have splits chosen on other gradients than the leaves'."""

    for_leaves: tuple[Any, Any]
    for_splits: tuple[Any, Any]


def run_round(
    ensemble: Ensemble,
    configuration: Configuration,
    matrix: DMatrix,
    number: int,
    source: CustomObjective | tuple[Any, Any] | None,
) -> None:
    """Add a round. Its gradients are the objective's, or come from `source`.

    `number` only names the round in reports. Random draws follow the model's count of rounds,
    so a resumed run equals an uninterrupted one wherever the caller starts counting.
    """
    data = dataset_of(matrix)
    model, objective, workers = ensemble.model, configuration.objective, current()
    configuration.require_agreement(workers)
    data.synchronize()
    if not ensemble.fitted:
        _initialize(ensemble, configuration, data, estimate=source is None)
    booster, threads = _booster_for(ensemble, data, configuration), configuration.threads
    cache = booster.cache
    if booster.can_fuse and source is None and not watch_round(number):
        if cache.rounds != model.n_rounds:
            ensemble.margins(cache, threads)
        if update := booster.fused_step(model):
            return ensemble.commit(update)
    if (baseline := booster.baseline(model, ensemble.original)) is None:
        margin = ensemble.margins(cache, threads)
    else:
        ensemble.fill_margins(margin := cache.new_buffer(), cache, baseline, threads)

    pairs = booster.gradients
    origin: str | CustomObjective | None = None
    booster.split_gradients = None
    if source is None:
        origin = objective.name
        seed = configuration.context.seed
        key = key_for(seed, "objective", model.n_rounds) if objective.is_random else NO_KEY
        objective.gradients(margin, data.labels.among(workers), pairs, key, threads)
    elif callable(source):
        origin = source
        returned = source(margin[0].copy() if len(margin) == 1 else margin.T.copy(), matrix)
        if isinstance(returned, SplitGradients):
            _store(returned.for_leaves, pairs)
            booster.split_gradients = _split_gradients(returned.for_splits, pairs, configuration)
        else:
            _store(returned, pairs)
    else:
        _store(source, pairs)

    watcher = watch_round(number, origin)
    if watcher:
        watcher.gradients(pairs, margin)
    if not booster.checks_gradients:
        _refuse_on_all_workers(number, pairs, origin, margin)
    try:
        update = booster.step(model, ensemble.original)
    except GradientError:
        _refuse_on_all_workers(number, pairs, origin, margin)
        raise
    if watcher:
        _show_leaves(watcher, update)
    ensemble.commit(update)
    if watcher:
        watcher.margins(ensemble.margins(cache, threads))


def _booster_for(
    ensemble: Ensemble, data: Dataset, configuration: Configuration
) -> GradientBooster:
    """Return the matrix's booster, rebuilt if the parameters, matrix or workers have changed."""
    booster = ensemble.boosters.get(data)
    if booster and booster.made_for == (configuration, data.revision, worker_group()):
        return booster
    cache = ensemble.cache_for(data)
    del booster  # its buffers are freed before the new ones are made
    if ensemble.boosters.pop(data, None) is None:
        _warn_of_unused(configuration)
    _check_trainable(ensemble.model, data)
    kind: type[GradientBooster] = backend_for(configuration).tree_booster
    if configuration.linear:
        kind = boosters.LinearBooster
    elif configuration.values["process_type"] == "update":
        kind = boosters.RevisingBooster
    booster = ensemble.boosters[data] = kind(ensemble.model, cache, data, configuration)
    return booster


def _check_trainable(model: BoostedModel, data: Dataset) -> None:
    x, weights = data.features.x, data.labels.weights
    # A sparse file shows only the columns that it uses.
    if x.shape[1] != model.n_features and not is_sparse(x):
        raise wrong_width(model.features, x.shape[1])
    has_weight = x.shape[0] and (weights is None or weights.any())
    start = model.n_rounds, model.base_score.tobytes()
    rows, weighted, starts = zip(*current().gather((x.shape[0], has_weight, start)), strict=True)
    if not any(rows):
        raise GradwoodError("The training data has 0 rows. Training needs at least one.")
    if not any(weighted):
        raise GradwoodError("Sample weights must contain at least one non-zero value.")
    if len(set(starts)) > 1:
        raise GradwoodError("The workers start from different models. Give all of them the same.")


def _show_leaves(watcher: RoundWatcher, update: RoundUpdate) -> None:
    if isinstance(update.body, LinearModel):
        watcher.leaf_values(update.body.weights)
    for tree in update.trees:
        nodes = np.sort(reachable_nodes(tree))
        leaves = tree.values[nodes[tree.nodes["left"][nodes] == LEAF]]
        watcher.leaf_values(leaves[:, 0] if leaves.shape[1] == 1 else leaves)


def _refuse_on_all_workers(number: int, pairs: Array, origin: Any, margin: Array) -> None:
    """If any worker has a gradient that is not finite, raise that worker's error on all."""
    workers = current()

    def check() -> None:
        try:
            refuse_nonfinite(number, pairs, origin, margin)
        except NonFiniteError as error:
            if workers.size > 1:
                message = f"On worker {workers.rank}, {error.args[0]}"
                raise NonFiniteError(message, error.blame) from None
            raise

    workers.on_each(check)


def _initialize(
    ensemble: Ensemble, configuration: Configuration, data: Dataset, estimate: bool
) -> None:
    workers = current()
    _, all_rows = workers.place(data.n_rows)
    if not all_rows or not data.n_features:
        raise GradwoodError(
            f"The training data has {all_rows} rows and {data.n_features} features. "
            "Training needs at least one of each."
        )
    ensemble.adopt(data)
    ensemble.apply(configuration)
    if estimate and ensemble.model.boost_from_average:
        objective, labels = configuration.objective, data.labels.among(workers)
        if (needed := objective.n_outputs(labels.n_targets)) != ensemble.model.n_outputs:
            raise GradwoodError(
                f"{objective.name} gives {needed} output(s) for these labels, but num_class or "
                f"num_target asks for {ensemble.model.n_outputs}. Leave that out, or for classes "
                "set objective='multi:softprob'."
            )
        ensemble.set_base_score(objective.estimate_base_score(labels), configuration)


def _warn_of_unused(configuration: Configuration) -> None:
    values = configuration.values
    if values["validate_parameters"] and values["verbosity"] and not current().rank:
        for name in configuration.unused_parameters():
            warnings.warn(
                f"Parameter {name!r} is not used: it means nothing to {values['booster']} with "
                f"{configuration.objective.name}.",
                stacklevel=5,
            )


def _split_gradients(derivatives: Any, pairs: Array, configuration: Configuration) -> Array | None:
    """Return them as (columns, n_rows, 2), or None if they are just the leaves' `pairs`."""
    n_rows, workers, values = pairs.shape[1], current(), configuration.values
    try:
        shape = np.shape(derivatives[0])
    except (TypeError, LookupError):
        raise GradwoodError("split_grad must return (gradients, hessians), or None.") from None
    widths = set(workers.gather(math.prod(shape) // n_rows if n_rows else None)) - {None}
    if len(widths) != 1 or not (width := widths.pop()) or (len(shape) > 1 and shape[0] != n_rows):
        raise GradwoodError(
            f"split_grad returned the shape {shape} for {n_rows} rows. Return (rows, columns), "
            "with the same columns on every worker."
        )
    _store(derivatives, reduced := np.empty((width, n_rows, 2), np.float32))
    if all(workers.gather(np.array_equal(reduced, pairs, equal_nan=True))):
        return None
    if not all(workers.gather(bool(np.isfinite(reduced).all()))):
        raise GradwoodError("split_grad returned values that are not finite. Check it.")
    if any(values["monotone_constraints"]):
        raise GradwoodError(
            "Monotonic constraints are not supported with reduced gradients. Leave out "
            "monotone_constraints, or return None from split_grad."
        )
    conflicts = {
        "set multi_strategy='multi_output_tree'": values["multi_strategy"] != "multi_output_tree",
        "use trees": configuration.linear,
        "leave out process_type='update'": values["process_type"] == "update",
        "leave out split_projections": values["split_projections"],
        "set device='cpu'": configuration.on_gpu,
    }
    for fix in filter(conflicts.get, conflicts):
        raise GradwoodError(f"To choose splits by the gradients of split_grad, {fix}.")
    return reduced


def _store(derivatives: Any, pairs: Array) -> None:
    n_outputs, n_rows, _ = pairs.shape
    try:
        gradients, hessians = derivatives
    except (TypeError, ValueError):
        raise GradwoodError("A custom objective must return (gradients, hessians).") from None
    for part, (name, given) in enumerate([("gradients", gradients), ("hessians", hessians)]):
        values = to_float32(given, f"The {name}")
        if n_rows == values.size == 0:
            continue
        if values.shape not in ((n_rows, n_outputs), (n_rows * n_outputs,)):
            raise GradwoodError(
                f"Mismatched size between the {name} and the training data: their shape is "
                f"{values.shape}, and the model needs {(n_rows, n_outputs)}. For several outputs, "
                "set num_class or num_target, or give labels with that many columns."
            )
        pairs[:, :, part] = values.reshape(n_rows, n_outputs).T
