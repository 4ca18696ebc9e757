"""`fit`: read, split, train, judge, save."""

import os
import secrets
import tempfile
from collections.abc import Iterable, Mapping, Sized
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any, Unpack

from gradwood.auto import cautions, scores
from gradwood.auto.blending import train_members
from gradwood.auto.boosting import Trees
from gradwood.auto.checkpoints import Checkpoints
from gradwood.auto.identity import identify
from gradwood.auto.intervals import Residuals
from gradwood.auto.job import Job
from gradwood.auto.members import Members
from gradwood.auto.messages import note, warn
from gradwood.auto.model import Model
from gradwood.auto.net import Net
from gradwood.auto.paths import check_model_path, check_outputs, check_report_path, checkpoint_path
from gradwood.auto.preparing import Roles, prepare
from gradwood.auto.reading import Names, Reading, opened, read_labelled
from gradwood.auto.reporting import Trial
from gradwood.auto.settings import MOST_ROUNDS, fold_count, read_request, tree_parameters
from gradwood.auto.storage import Contents, Training
from gradwood.auto.tasks import choose_metrics
from gradwood.auto.validation import divide, one_split
from gradwood.loop.callback import Callback, require_at_least
from gradwood.runtime import workers
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath, remove_partials
from gradwood.runtime.scratch import limited, own_memory, parse_size

# Of a time limit, training gets this share. Judging and saving a model take longer as it grows.
_TRAINING_SHARE = 0.75
_REPORT_SECONDS = 0.5
#: The command line for the report to quote, in place of the call.
COMMAND: ContextVar[str] = ContextVar("command", default="")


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
    memory_limit: int | str | None = None,
    scratch: StrPath | None = None,
    checkpoint: StrPath | None = None,
    checkpoint_every: float | None = None,
    resume: bool = False,
    callbacks: Iterable[Callback] = (),
    **reading: Unpack[Reading],
) -> Model:
    """Train a model that predicts the column `target` from the others.

    `table` is a path, a glob, or a pandas, Polars or Arrow table. Each keyword is the flag of
    `gradwood train` with that name, and `set` is a dict of parameters. Nothing is written unless
    `out`, `report` or `checkpoint` names a file; if that fails, the OSError has the `model`.
    `callbacks` join the loop that trains the trees, and the one that trains the net.
    """
    arguments = dict(locals())
    changes = {**(set or {}), **({} if device in (None, "cpu") else {"device": device})}
    started = monotonic()  # before PyTorch is imported for a net
    request = read_request(changes, task, metric, seed, threads, model, effort, time_limit)
    deadline = None if request.time_limit is None else started + request.time_limit
    if deadline is not None and report is not None:
        deadline -= _REPORT_SECONDS
    if isinstance(target, Sized) and not isinstance(target, str | tuple):
        raise GradwoodError(
            "target is the name of one of the table's columns. For X and y, use "
            "gradwood.GradwoodClassifier or GradwoodRegressor."
        )
    roles = Roles(target, drop, categorical, weight, query, split_by, time)
    if valid is not None and (split_by is not None or time is not None):
        raise GradwoodError(
            "--valid gives the held-out rows, so --split-by and --time have nothing to choose. "
            "Use one or the other."
        )
    if (request.folds or 1) > 1 and (valid is not None or time is not None):
        raise GradwoodError("--valid and --time make one split. Leave out --set folds.")
    listeners = _checked_callbacks(callbacks)
    limit = None if memory_limit is None else parse_size(memory_limit)
    if scratch is not None and not os.path.isdir(scratch):
        raise GradwoodError(f"There is no folder {os.fspath(scratch)} for --scratch. Make it.")
    group = workers.current()
    group.on_first(lambda: check_model_path(out))
    group.on_first(lambda: check_report_path(report))
    path = group.on_first(lambda: checkpoint_path(checkpoint, out))
    group.on_first(lambda: check_outputs([out, report, path], [table, valid]))
    if path is None and (resume or checkpoint_every is not None):
        raise GradwoodError("There is no file for the checkpoint. Name one with --checkpoint.")
    require_at_least(0, checkpoint_every=checkpoint_every)
    checkpoints = Checkpoints(path, checkpoint_every)

    with limited(limit, scratch):
        with opened(table, reading, request.threads) as source:
            prepared = prepare(source, roles, request)
        encoding, left_out, n_rows = prepared.encoding, prepared.left_out, prepared.total_rows
        notes, warnings = prepared.notes, prepared.warnings
        metrics = choose_metrics(encoding.label.task, request.metric)
        if valid is None:
            n_folds = fold_count(request, encoding.label, prepared.rows)
            given, validation = None, divide(prepared, n_folds, request.seed)
        else:
            with opened(valid, reading, request.threads) as source:
                given, *said = read_labelled(source, encoding, request.threads, shared=True)
            notes, warnings = notes + said[0], warnings + said[1]
            validation = one_split(prepared.rows, given, "those given as --valid")
        if path is not None:
            # What the user's callbacks do may have changed unseen, but not between restarts.
            unasked = not listeners or os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
            judged = None if given is None else validation.held_out
            identity = identify(request, prepared, metrics[0], judged, listeners)
            checkpoints.open(identity, resume=resume, unasked=unasked)
        del prepared, given  # frees the whole matrix, now that it has been divided
        label, training = encoding.label, validation.training
        parameters = tree_parameters(request, label, encoding.schema.features, training)
        constant = scores.constant_guess(label, training, parameters.get("quantile_alpha", ()))
        note(notes + _past_limit(limit))
        warn(warnings)

        job = Job(validation, encoding, request, parameters, metrics[0], constant, deadline)
        job = replace(job, checkpoints=checkpoints, listeners=listeners, is_first=not group.rank)
        job = job.share_of_time(_TRAINING_SHARE)
        members, outputs = train_members(job)
        endings, doubts = _endings(job, members), _doubts(job, members)
        note(endings)
        warn(doubts)

    held_out, how = validation.held_out, validation.description
    found = scores.score(metrics, parameters, held_out, outputs, constant)
    record = Training(n_rows, len(held_out), how, found, constant, left_out, warnings + doubts)
    residuals = Residuals.of(held_out, outputs[:, 0]) if label.task == "regression" else None
    contents = Contents(encoding, members, record, residuals)
    trial = Trial.of(contents, held_out, outputs, found, "held-out row")
    trained = Model(contents, trial, notes + endings)
    try:
        group.on_first(lambda: _write(trained, out, report, COMMAND.get() or _call_text(arguments)))
    except OSError as error:
        vars(error)["model"] = trained
        raise
    if not group.rank:
        checkpoints.remove()
    return trained


def _checked_callbacks(callbacks: Iterable[Callback]) -> list[Callback]:
    listeners = list(callbacks) if isinstance(callbacks, Iterable) else None
    if listeners is None or not all(isinstance(each, Callback) for each in listeners):
        raise GradwoodError("callbacks is a list of gradwood.loop.Callback objects.")
    return listeners


def _past_limit(limit: int | None) -> list[str]:
    if limit is None or (used := own_memory()) <= limit:
        return []
    return [
        f"The process takes {used / 1e6:,.0f} MB before training, and --memory-limit is "
        f"{limit / 1e6:,g} MB. Only large arrays can go to disk, so it will stay above the limit."
    ]


def _write(model: Model, out: StrPath | None, report: StrPath | None, command: str) -> None:
    """Write the model and its report. A model that can't be written goes to a temporary file."""
    for path in filter(None, (out, report)):
        remove_partials(path)
    try:
        if out is not None:
            model.save(out)
    except OSError as error:
        with suppress(OSError):
            spare = Path(tempfile.gettempdir(), f"gradwood-{secrets.token_hex(4)}.gw")
            model.save(spare)
            error.strerror = f"{error.strerror}. The model is in {spare} instead"
        raise
    if report is not None:
        model.report(report, command=command)


def _endings(job: Job, members: Members) -> list[str]:
    """Say so if training ended before the score had stopped improving."""
    endings = (
        _ending(job, members.trees) if members.trees else None,
        _net_ending(job, members.net) if members.net else None,
    )
    return list(dict.fromkeys(filter(None, endings)))


def _cut_short(job: Job) -> str:
    cause = "A callback" if job.deadline is None else "The time limit"
    return f"{cause} ended training. The model is the best one so far."


def _ending(job: Job, trees: Trees) -> str | None:
    rounds, request = len(trees.curves["held-out"]), job.request
    if rounds - trees.data.n_rounds >= request.patience:
        return None
    if rounds < request.rounds:
        return _cut_short(job)
    if trees.data.n_rounds == request.rounds == MOST_ROUNDS:
        return "The score was still improving at the last round. --set rounds=N allows more."
    return None


def _net_ending(job: Job, net: Net) -> str | None:
    epochs, limits = len(net.curve), net.parameters
    was_cut = epochs < limits["net_epochs"] and epochs - net.epochs < limits["net_patience"]
    return _cut_short(job) if was_cut else None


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
