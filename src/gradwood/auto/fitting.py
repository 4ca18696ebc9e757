"""`fit`: read, split, train, judge, save."""

import os
from collections.abc import Mapping
from time import monotonic
from typing import Any, Unpack

from gradwood.auto import cautions, scores
from gradwood.auto.blending import train_members
from gradwood.auto.boosting import Trees
from gradwood.auto.intervals import Residuals
from gradwood.auto.job import Job
from gradwood.auto.members import Members
from gradwood.auto.messages import note, warn
from gradwood.auto.model import Model
from gradwood.auto.net import Net
from gradwood.auto.paths import check_outputs
from gradwood.auto.preparing import Roles, prepare
from gradwood.auto.reading import Names, Reading, opened, read_labelled
from gradwood.auto.reporting import Trial
from gradwood.auto.settings import MOST_ROUNDS, fold_count, read_request, tree_parameters
from gradwood.auto.storage import Contents, Training
from gradwood.auto.tasks import choose_metrics
from gradwood.auto.validation import divide, one_split
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath

# Of a time limit, training gets this share. Judging and saving a model take longer as it grows.
_TRAINING_SHARE = 0.75
REPORT_SECONDS = 0.5
_OUT_OF_TIME = "The time limit ended training. The model is the best one so far."


def fit(
    table: Any,
    target: str | None = None,
    *,
    task: str | None = None,
    valid: Any = None,
    drop: Names = (),
    categorical: Names = (),
    weight: str | None = None,
    query: str | None = None,
    split_by: str | None = None,
    time: str | None = None,
    metric: str | None = None,
    model: str = "trees",
    effort: str = "normal",
    time_limit: float | None = None,
    set: Mapping[str, Any] | None = None,
    device: str | None = None,
    threads: int | None = None,
    seed: int = 0,
    out: StrPath | None = None,
    report: StrPath | None = None,
    **reading: Unpack[Reading],
) -> Model:
    """Train a model that predicts the column `target` from the others.

    `table` is a path, a glob, or a pandas, Polars or Arrow table. Each keyword is the flag of
    `gradwood train` with that name, and `set` is a dict of parameters. Nothing is written unless
    `out` or `report` names a file.
    """
    arguments = dict(locals())
    changes = {**(set or {}), **({} if device in (None, "cpu") else {"device": device})}
    started = monotonic()  # before PyTorch is imported for a net
    request = read_request(changes, task, metric, seed, threads, model, effort, time_limit)
    deadline = None if request.time_limit is None else started + request.time_limit
    if deadline is not None and report is not None:
        deadline -= REPORT_SECONDS
    roles = Roles(target, drop, categorical, weight, query, split_by, time)
    if valid is not None and (split_by is not None or time is not None):
        raise GradwoodError(
            "--valid gives the held-out rows, so --split-by and --time have nothing to choose. "
            "Use one or the other."
        )
    if (request.folds or 1) > 1 and (valid is not None or time is not None):
        raise GradwoodError("--valid and --time make one split. Leave out --set folds.")
    check_outputs([out, report], [table, valid])

    with opened(table, reading, request.threads) as source:
        prepared = prepare(source, roles, request)
    encoding, left_out, n_rows = prepared.encoding, prepared.left_out, len(prepared.rows)
    notes, warnings = prepared.notes, prepared.warnings
    metrics = choose_metrics(encoding.label.task, request.metric)
    if valid is None:
        n_folds = fold_count(request, encoding.label, prepared.rows)
        validation = divide(prepared, n_folds, request.seed)
    else:
        with opened(valid, reading, request.threads) as source:
            held_out, more_notes, more_warnings = read_labelled(source, encoding, request.threads)
        notes, warnings = [*notes, *more_notes], [*warnings, *more_warnings]
        validation = one_split(prepared.rows, held_out, "those given as --valid")
    del prepared  # frees the whole matrix, now that it has been divided
    training, held_out = validation.training, validation.held_out
    parameters = tree_parameters(request, encoding.label, encoding.schema.features, training)
    constant = scores.constant_guess(encoding.label, training, parameters.get("quantile_alpha", ()))
    note(notes)
    warn(warnings)

    job = Job(validation, encoding, request, parameters, metrics[0], constant, deadline)
    job = job.share_of_time(_TRAINING_SHARE)
    members, outputs = train_members(job)
    endings = (
        _ending(job, members.trees) if members.trees else None,
        _net_ending(members.net) if members.net else None,
    )
    for ending in dict.fromkeys(filter(None, endings)):
        notes.append(ending)
        note([ending])
    found = scores.score(metrics, parameters, held_out, outputs, constant)
    doubts = _doubts(job, members)
    warn(doubts)

    how, warnings = validation.description, [*warnings, *doubts]
    record = Training(n_rows, len(held_out), how, found, constant, left_out, warnings)
    has_intervals = encoding.label.task == "regression"
    residuals = Residuals.of(held_out, outputs[:, 0]) if has_intervals else None
    contents = Contents(encoding, members, record, residuals)
    trained = Model(contents, Trial.of(contents, held_out, outputs, found, "held-out row"), notes)
    if out is not None:
        trained.save(out)
    if report is not None:
        trained.report(report, command=_call_text(arguments))
    return trained


def _ending(job: Job, trees: Trees) -> str | None:
    """Say so if training ended before the score had stopped improving."""
    rounds, request = len(trees.curves["held-out"]), job.request
    if rounds - trees.data.n_rounds >= request.patience:
        return None
    if rounds < request.rounds:
        return _OUT_OF_TIME
    if trees.data.n_rounds == request.rounds == MOST_ROUNDS:
        return "The score was still improving at the last round. --set rounds=N allows more."
    return None


def _net_ending(net: Net) -> str | None:
    epochs, limits = len(net.curve), net.parameters
    was_cut = epochs < limits["net_epochs"] and epochs - net.epochs < limits["net_patience"]
    return _OUT_OF_TIME if was_cut else None


def _doubts(job: Job, members: Members) -> list[str]:
    classes, features = job.encoding.label.classes, job.encoding.schema.features
    first, gains = job.validation.folds[0], members.gains(features)
    return [
        *cautions.likely_leaks(first.training, first.held_out, features, gains, len(classes)),
        *cautions.shared_duplicates(job.validation.folds),
        *cautions.rare_classes(job.validation, classes),
        *cautions.coarse_labels(job.validation.training),
        *cautions.few_held_out(job.validation.held_out),
    ]


def _call_text(arguments: dict[str, Any]) -> str:
    """Return the call to `fit` as it might have been typed, for the report."""

    def text(name: str, value: Any) -> str:
        if isinstance(value, os.PathLike):
            return repr(os.fspath(value))
        is_frame = name in ("table", "valid") and not isinstance(value, str)
        return f"<{type(value).__name__}>" if is_frame else repr(value)

    defaults = fit.__kwdefaults__ or {}
    keywords = arguments.pop("reading")
    given = {name: value for name, value in arguments.items() if not _is(value, defaults.get(name))}
    parts = [f"{name}={text(name, value)}" for name, value in {**given, **keywords}.items()]
    return f"gradwood.fit({', '.join(parts)})"


def _is(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, str) and value == default)
