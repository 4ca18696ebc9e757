"""Trains a model's net, on the folds that its trees would have."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradwood.auto.data import exact_sums
from gradwood.auto.data.dataset import ByRow, Rows
from gradwood.auto.model.derived.features import Derived
from gradwood.auto.model.members.net import Net
from gradwood.auto.options.net import USE_TREES, net_parameters
from gradwood.auto.options.tasks import TASKS
from gradwood.auto.train.features.target_encoding import choose_encoded, encode_folds
from gradwood.auto.train.job import TrainedMember, TrainingJob
from gradwood.loop import Callback, CallbackAction, CallbackContext, EarlyStopping
from gradwood.matrix.forms import is_sparse, to_dense
from gradwood.nets.table.batches import FoldRows, FoldShard
from gradwood.nets.table.targets import NET_TASKS, NetTarget
from gradwood.nets.table.training import SCORE, NetParams, train
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for, uniforms
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.runtime.workers import alone, current
from gradwood.tables import Feature

MAX_FEATURES = 5000
MAX_SPARSE_CELLS = 250_000_000  # the net reads a sparse table as a dense one
_MANY_LEVELS = 50  # with fewer, a category's embedding does as well without target means
_TRAINING_SHARE = 0.9  # of a time limit; the rest is for predicting the held-out rows
_SHUFFLED_CELLS = 2_000_000  # in all the matrices that importance is measured on
_SHUFFLED_ROWS = 20, 256
_SAMPLED_CELLS, _MIN_SAMPLED = 4_000_000, 2000  # of a large table, to scale its features by


def check_job(job: TrainingJob) -> None:
    """Refuse what a net can't do, before any time is spent on trees."""
    task, x = job.encoding.label.task, job.validation.training.x
    if task not in NET_TASKS:
        raise GradwoodError(f"A net can't be trained for {task}. ", *USE_TREES)
    objective, default = job.parameters["objective"], TASKS[task].objectives[0]
    if objective != default and not job.loss.metric:
        rule = f" is {default}, not {objective}. "
        raise GradwoodError("A net's one objective for ", Option("task", task), rule, *USE_TREES)
    n_rows, n_features = job.validation.training.total, x.shape[1]
    n_cells = n_rows * n_features * len(job.validation.folds)
    if n_features > MAX_FEATURES or (is_sparse(x) and n_cells > MAX_SPARSE_CELLS):
        raise GradwoodError(
            f"A net takes up to {MAX_FEATURES:,} features and, from a sparse file, "
            f"{MAX_SPARSE_CELLS:,} cells in all its folds. This table gives {n_features:,} and "
            f"{n_cells:,}. ",
            *USE_TREES,
        )


def train_net(job: TrainingJob) -> TrainedMember:
    """Workers divide the steps on a large table.

    On a small one that would cost more than it saves, so each trains alone, and all take rank 0's.
    """
    if job.validation.training.workers.size > 1 or (workers := current()).size == 1:
        return _train_net(job)
    with alone():
        net, outputs, notes = _train_net(job)
    stored, outputs, notes = workers.from_first((net.to_stored(1.0), outputs, notes))
    if workers.rank:
        net = Net.from_stored(stored, job.encoding, net.threads)
    return TrainedMember(net, outputs, notes)


def _train_net(job: TrainingJob) -> TrainedMember:
    validation, features = job.validation, job.encoding.schema.features
    n_rows, n_folds = validation.folds[0].training.total, len(validation.folds)
    parameters = net_parameters(job.settings.net_parameters, n_rows, len(features), n_folds)
    patience = parameters["net_patience"]

    def early_stopped(job: TrainingJob, stage: str, *more: Callback) -> tuple[Net, Array]:
        stopping = EarlyStopping(patience, job.min_delta, SCORE, restore_best=True)
        net, outputs = _run(job, parameters, stage, [stopping, *more])
        epochs = 0 if stopping.best_epoch is None else stopping.best_epoch + 1
        return replace(net, epochs=epochs), outputs

    net, outputs = early_stopped(job.before_refit(), "net")
    epochs, ran = net.epochs, len(net.curves["held-out"])
    was_stopped = ran < parameters["net_epochs"] and ran - epochs < patience
    if job.refit is not None:
        # The latest rows may have stopped it early only because they differ from the rest.
        may_be_too_few = job.split_at_random is not None and epochs < patience and not was_stopped
        if may_be_too_few and (probe := job.share_of_time(0.4).on_random_split()):
            epochs = max(epochs, early_stopped(probe, "net probe", _StopAfter(patience))[0].epochs)
        # It takes about as long as the scored net did, unless not one epoch of that had time.
        refit = replace(job, validation=job.refit, deadline=None if epochs else job.deadline)
        refitted, _ = _run(refit, parameters, "net refit", [_StopAfter(epochs)])
        net = replace(refitted, curves=net.curves, epochs=epochs)
    if not job.out_of_time():
        net = replace(net, column_importance=_importance(net, validation.held_out, features))
    return TrainedMember(net, outputs, [job.stopped_note] * was_stopped)


def _run(
    job: TrainingJob, parameters: Mapping[str, Any], stage: str, stoppers: Sequence[Callback]
) -> tuple[Net, Array]:
    settings, rows, features = job.settings, job.validation.training, job.encoding.schema.features
    tables, folds = encode_folds(job, job.validation, choose_encoded(job, _MANY_LEVELS))
    sizes = {name.removeprefix("net_"): value for name, value in parameters.items()}
    del sizes["patience"]
    callbacks = [*stoppers, *job.callbacks(stage, "epoch", SCORE)]
    callbacks += job.share_of_time(_TRAINING_SHARE).time_limit()

    order = np.argsort(np.concatenate([fold.positions for fold in folds]))
    quantiles = job.parameters.get("quantile_alpha", ())
    target = _target(job.encoding.label.task, rows, quantiles)
    training = [fold.training for fold in folds]
    predictor, outputs, scores = train(
        list(map(_to_shard, training)) if rows.large else list(map(_to_fold_rows, training)),
        [_to_fold_rows(fold.held_out) for fold in folds],
        [feature.categorical for feature in features],
        replace(target, metric=job.loss.metric, slope=job.parameters.get("huber_slope", 1.0)),
        job.baseline.guess(job.loss.metric),
        NetParams(**sizes),
        lambda outputs: job.score(outputs[order]).model,
        maximize=job.constant_score.higher_is_better,
        callbacks=callbacks,
        resume=job.checkpoints.state(stage),
        seed=settings.seed,
        threads=settings.threads,
    )
    curves = {"held-out": [float(f"{score:.6g}") for score in scores]}
    used = {**parameters, "folds": len(folds), "seed": settings.seed, **settings.non_defaults()}
    used |= {"quantile_alpha": list(quantiles)} if quantiles else {}
    derived = Derived(*tables)
    net = Net(predictor, threads=settings.threads, derived=derived, parameters=used, curves=curves)
    return net, outputs[order]


class _StopAfter(Callback):
    """Stops after so many epochs, on the learning rate schedule of the full run."""

    def __init__(self, count: int) -> None:
        self._count = count

    def on_epoch_begin(self, context: CallbackContext) -> CallbackAction | None:
        return CallbackAction.STOP if context.epoch >= max(self._count, 1) else None


def _to_fold_rows(rows: Rows) -> FoldRows:
    return FoldRows(to_dense(rows.x), rows.labels, rows.weights)


def _to_shard(rows: Rows) -> FoldShard:
    _, first, total = rows.shard
    weights, unweighted = rows.weights, replace(rows, weights=None)
    return FoldShard(
        range(first, first + len(rows)),
        total,
        1.0 if weights is None else _mean(unweighted, weights.__getitem__),
        lambda positions: _to_fold_rows(rows.take(positions)),
        to_dense(rows.sample(max(_SAMPLED_CELLS // rows.x.shape[1], _MIN_SAMPLED)).x),
    )


def _target(task: str, rows: Rows, quantiles: Sequence[float]) -> NetTarget:
    labels = rows.labels
    if not rows.large:
        return NetTarget.learn(task, labels, rows.weights, quantiles)
    mean = _mean(rows, labels.__getitem__)
    variance = _mean(rows, lambda span: (labels[span] - mean) ** 2)
    ends = np.array(rows.workers.gather((labels.min(initial=np.inf), labels.max(initial=-np.inf))))
    return NetTarget.of(task, mean, variance, (ends[:, 0].min(), ends[:, 1].max()), quantiles)


def _mean(rows: Rows, values: ByRow) -> float:
    def total(amounts: exact_sums.FixedPoint) -> float:
        return sum(rows.workers.gather(int(amounts.multiples.sum()))) * amounts.unit

    return total(exact_sums.weighted(rows, values)) / total(exact_sums.weighted(rows))


def _importance(net: Net, rows: Rows, features: Sequence[Feature]) -> dict[str, float]:
    """Return each column's permutation importance; nothing for a very wide table."""
    columns = dict.fromkeys(feature.column for feature in features)
    min_rows, max_rows = _SHUFFLED_ROWS
    size = min(_SHUFFLED_CELLS // (len(columns) * len(features)), max_rows)
    if size < min_rows:
        return {}
    x = to_dense(Rows(rows.x, rows.labels).sample(size).x)
    permuted = x[np.argsort(uniforms(key_for("importance"), np.arange(len(x))))]
    is_shuffled = np.array([[feature.column == name for feature in features] for name in columns])
    shuffled = np.where(is_shuffled[:, None], permuted, x).reshape(-1, len(features))
    outputs = net.predict(shuffled).reshape(len(columns), len(x), -1)
    moves = np.abs(outputs - net.predict(x).astype(np.float64)).mean(axis=(1, 2))
    return {column: float(f"{move:.6g}") for column, move in zip(columns, moves, strict=True)}
