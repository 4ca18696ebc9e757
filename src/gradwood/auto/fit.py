"""`fit`: read, split, train, judge, save."""

import os
from collections.abc import Iterable, Mapping, Sized
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, Unpack

from gradwood.auto.checks import data_checks
from gradwood.auto.data import losses
from gradwood.auto.data.baseline import baseline_of
from gradwood.auto.data.encoder import Names, Reading, check_keywords, opened, read_labelled
from gradwood.auto.data.folds import Validation, all_rows, divide, one_split
from gradwood.auto.data.load import Prepared, Roles, prepare
from gradwood.auto.model import summary
from gradwood.auto.model.blend import Members
from gradwood.auto.model.conformal import Residuals
from gradwood.auto.model.gw_file import Contents, Training
from gradwood.auto.model.model import Model
from gradwood.auto.options.log import note, note_reading, warn, without_examples
from gradwood.auto.options.request import (
    Request,
    fold_count,
    is_parameter,
    read_request,
    tree_parameters,
)
from gradwood.auto.options.tasks import choose_metrics
from gradwood.auto.outputs import Outputs
from gradwood.auto.train.checkpoint import Checkpoints
from gradwood.auto.train.identity import as_it_began, columns_of, identify
from gradwood.auto.train.job import Job, Refit
from gradwood.auto.train.run import train_members
from gradwood.loop.callback import Callback, require_at_least
from gradwood.runtime import workers
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath
from gradwood.runtime.scratch import limited, own_memory, parse_size

# Of a time limit, training gets this share. Judging and saving a model take longer as it grows.
_TRAINING_SHARE = 0.75
_REPORT_SECONDS = 0.5
#: The command's own outputs: it quotes its line in the report, and chooses names by default.
COMMAND: ContextVar[Outputs | None] = ContextVar("command", default=None)


def fit(
    table: Any,
    target: str | None = None,
    *,
    task: str | None = None,
    positive: Any = None,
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
    refit: bool = True,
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
    has_parameters = any(map(is_parameter, reading.keys() - Reading.__annotations__))
    advice = " Parameters go in set={...}." if has_parameters else ""
    check_keywords(reading, fit.__kwdefaults__ or (), advice)
    changes = {**(set or {}), **({} if device in (None, "cpu") else {"device": device})}
    started = monotonic()  # before PyTorch is imported for a net
    request = read_request(changes, task, metric, seed, threads, model, effort, time_limit)
    request = replace(request, positive=positive, refit=bool(refit))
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
    group, outputs = workers.current(), COMMAND.get() or Outputs(out, report, _call_text(arguments))
    path = group.on_first(lambda: outputs.check([table, valid], checkpoint))
    if path is None and (resume or checkpoint_every is not None):
        raise GradwoodError("There is no file for the checkpoint. Name one with --checkpoint.")
    require_at_least(0, checkpoint_every=checkpoint_every)
    checkpoints = Checkpoints(path, checkpoint_every)
    if earlier := (checkpoints.earlier_job() if resume else None) or {}:
        request = as_it_began(request, earlier)

    with limited(limit, scratch):
        with opened(table, reading, request.threads) as source:
            used = columns_of(earlier, source.names)
            prepared = prepare(source, roles, request, valid is not None, used)
        metrics = choose_metrics(prepared.encoding.label.task, request.metric)
        prepared, validation = _split(prepared, valid, reading, request)
        if path is not None:
            # What the user's callbacks do may have changed unseen, but not between restarts.
            unasked = not listeners or os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
            judged = None if valid is None else validation.held_out
            identity = identify(request, prepared, metrics[0], judged, listeners)
            checkpoints.open(identity, resume=resume, unasked=unasked)
        job = _job(
            prepared, validation, request, metrics[0], refits=request.refit and valid is None
        )
        job = replace(job, checkpoints=checkpoints, listeners=listeners, is_first=not group.rank)
        job = replace(job, deadline=deadline).share_of_time(_TRAINING_SHARE)
        n_rows, left_out, warnings = prepared.total_rows, prepared.left_out, prepared.warnings
        notes = [*prepared.notes, *prepared.remarks]
        note_reading(prepared.notes)
        note([*prepared.remarks, *_past_limit(limit)])
        warn(warnings)
        del prepared  # frees the whole matrix, unless a refit needs it

        members, predictions, endings = train_members(job)
        doubts = data_checks.doubts(job, members, is_random=valid is time is None)
        note(endings)
        warn(doubts)

    warnings = without_examples(warnings) + doubts
    contents = _contents(job, members, predictions, metrics, n_rows, left_out, warnings)
    trial = summary.Trial.of(contents, validation.held_out, predictions)
    trained = Model(contents, trial, notes + endings)
    try:
        group.on_first(lambda: outputs.write(trained, table, reading.get("sheet")))
    except OSError as error:
        vars(error)["model"] = trained
        raise
    if not group.rank:
        checkpoints.remove()
    return trained


def _split(
    prepared: Prepared, valid: Any, reading: Reading, request: Request
) -> tuple[Prepared, Validation]:
    """Divide the rows, or read those that are given to be held out."""
    if valid is None:
        n_folds = fold_count(request, prepared.encoding.label, prepared.rows)
        return prepared, divide(prepared, n_folds, request.seed)
    with opened(valid, reading, request.threads) as source:
        given, notes, warnings = read_labelled(
            source, prepared.encoding, request.threads, True, prepared.unseen_columns
        )
    said = replace(prepared, notes=prepared.notes + notes, warnings=prepared.warnings + warnings)
    return said, one_split(prepared.rows, given, "those given as --valid")


def _job(
    prepared: Prepared, validation: Validation, request: Request, metric: str, refits: bool
) -> Job:
    encoding, label, rows = prepared.encoding, prepared.encoding.label, prepared.rows
    parameters = tree_parameters(
        request, label, encoding.schema.features, validation.training, encoding.offset
    )
    baseline = baseline_of(label, validation.training, parameters, encoding.offset)
    stopping = metric
    if request.aim:
        stopping = losses.stopping_metric(metric, label.task, parameters)
    job = Job(validation, encoding, request, parameters, stopping, baseline, None)
    job.defined(metric)
    if losses.parameters_for(request.aim, label.task, validation.training, request.parameters):
        job = replace(job, loss=losses.Loss.of(metric, baseline))
    if not refits or len(validation.folds) > 1:
        return job
    at_random = None
    if prepared.times is not None:
        at_random = partial(divide, replace(prepared, times=None), 1, request.seed)
    return replace(job, refit=Refit(all_rows(rows, validation), at_random))


def _contents(
    job: Job,
    members: Members,
    predictions: Array,
    metrics: list[str],
    n_rows: int,
    left_out: dict[str, str],
    warnings: list[str],
) -> Contents:
    held_out, how = job.validation.held_out, job.validation.description
    if job.refit is not None:
        how += f" The saved model was then refitted on all {n_rows:,} rows."
    found = job.judge.scores(metrics, held_out, predictions)
    noise = job.judge.noise(metrics[0], held_out, predictions)
    record = Training(
        n_rows, len(held_out), how, found, noise, job.baseline, job.metric, left_out, warnings
    )
    is_number = job.encoding.label.task == "regression"
    residuals = Residuals.of(held_out, predictions[:, 0]) if is_number else None
    return Contents(job.encoding, members, record, residuals)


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
