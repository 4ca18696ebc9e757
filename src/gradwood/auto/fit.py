"""`fit`: load, train, evaluate and write."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from time import monotonic
from typing import Any, Unpack

import numpy as np

from gradwood.auto import records
from gradwood.auto.checks.data_checks import check_run
from gradwood.auto.checks.ending import without_sudden_ending
from gradwood.auto.data.encoder import read_labelled
from gradwood.auto.intervals import residuals_of
from gradwood.auto.like import like_earlier, recorded_options
from gradwood.auto.model.gw_file import Contents
from gradwood.auto.model.model import Model
from gradwood.auto.model.scores.conformal import LevelChange
from gradwood.auto.model.summary import sample_of
from gradwood.auto.options.fit_options import FitOptions
from gradwood.auto.options.log import note, note_reading, warn
from gradwood.auto.options.reading import Names, Reading, check_keywords, open_table
from gradwood.auto.options.settings import PARAMETER_NAMES, TrainSettings, read_settings
from gradwood.auto.options.tasks import choose_metrics
from gradwood.auto.options.threshold import require_two_classes
from gradwood.auto.outputs import Outputs
from gradwood.auto.prepare.folds import fold_count, make_folds, one_split
from gradwood.auto.prepare.load import LoadSummary, load_training_data
from gradwood.auto.prepare.text_scores import TextScores
from gradwood.auto.train.checkpoint import Checkpoints
from gradwood.auto.train.identity import earlier_settings, identify, v1_columns
from gradwood.auto.train.job import TrainingJob, make_job
from gradwood.auto.train.run import train_blend
from gradwood.loop.callback import Callback
from gradwood.runtime.files import StrPath
from gradwood.runtime.scratch import limited, own_memory, parse_size
from gradwood.runtime.workers import current

# Of a time limit, training gets this share. Scoring and saving a model take longer as it grows.
_TRAINING_SHARE = 0.75
_REPORT_SECONDS = 0.5


def fit(
    table: Any,
    target: str | None = None,
    *,
    task: str | None = None,
    positive: Any = None,
    valid: Any = None,
    drop: Names = (),
    categorical: Names = (),
    text: Names = (),
    weight: str | None = None,
    query: str | None = None,
    exposure: str | None = None,
    event: str | None = None,
    split_by: str | None = None,
    time: str | None = None,
    series: Names = (),
    metric: str | None = None,
    threshold: float | str | None = None,
    like: Model | StrPath | None = None,
    model: str | None = None,
    effort: str | None = None,
    refit: bool | None = None,
    time_limit: float | None = None,
    set: Mapping[str, Any] | None = None,
    device: str | None = None,
    threads: int | None = None,
    seed: int | None = None,
    out: StrPath | None = None,
    report: StrPath | None = None,
    held_out: StrPath | None = None,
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
    a keyword such as `out` names a file; if that fails, the OSError has the `model`.
    `callbacks` join the loop that trains the trees, and the one that trains the net.
    """
    advice = " Parameters go in set={...}." if reading.keys() & PARAMETER_NAMES else ""
    check_keywords(reading, fit.__kwdefaults__ or (), advice)
    options = FitOptions(
        table=table, target=target, task=task, positive=positive, valid=valid, drop=drop,
        categorical=categorical, text=text, weight=weight, query=query, split_by=split_by,
        time=time, series=series, exposure=exposure, event=event, threshold=threshold, like=like,
        held_out=held_out,
        metric=metric, model=model, effort=effort, refit=refit, time_limit=time_limit, set=set,
        device=device, threads=threads, seed=seed, out=out, report=report,
        memory_limit=memory_limit, scratch=scratch, checkpoint=checkpoint,
        checkpoint_every=checkpoint_every, resume=resume, callbacks=callbacks, reading=reading,
    )  # fmt: skip
    return run_fit(options, Outputs(out, report, _call_text(options)), monotonic())


def run_fit(options: FitOptions, outputs: Outputs, started: float) -> Model:
    """The body of `fit` and of `gradwood train`. Any time limit counts from `started`."""
    options = (options if options.like is None else like_earlier(options)).with_defaults()
    settings, workers = read_settings(options), current()
    limit = None if options.memory_limit is None else parse_size(options.memory_limit)
    path = workers.on_first(lambda: outputs.check(options))
    checkpoints = Checkpoints(path, options.checkpoint_every)

    with limited(limit, options.scratch):
        job, loaded, ending = _load(options, settings, checkpoints)
        if settings.time_limit is not None:
            seconds = settings.time_limit - (0 if options.report is None else _REPORT_SECONDS)
            job = replace(job, deadline=started + seconds).share_of_time(_TRAINING_SHARE)
        note_reading(loaded.notes)
        note([*loaded.remarks, *_memory_note(limit)])
        warn(loaded.warnings)
        blend, predictions, notes = train_blend(job)
        warnings = check_run(job, blend, options.splits_at_random)
        decision, problems = records.decision_of(job, options.threshold, predictions)
        note(notes)
        warn(warnings := warnings + problems)
        profile = records.profile_of(job, blend, predictions)
        residuals = residuals_of(job, blend, predictions, ending)
        record = records.record_of(job, predictions, decision, loaded, warnings)
    record = replace(record, options=recorded_options(options))
    contents = Contents(job.encoding, blend, record, residuals, decision, profile)
    time = job.timeline and (job.timeline.column, job.timeline.has_dates)
    sample = sample_of(contents, job.validation.held_out, predictions, time)
    folds = np.empty(len(predictions), np.int64)
    for number, fold in enumerate(job.validation.folds[:: 1 if job.timeline is None else -1]):
        folds[fold.positions] = number
    sample = sample._replace(folds=folds)
    contents = replace(contents, sample=sample, notes=[*loaded.notes, *loaded.remarks, *notes])
    try:
        workers.on_first(lambda: outputs.write(contents, options))
    except OSError as error:
        error.model = Model(contents)  # type: ignore[attr-defined]
        raise
    if not workers.rank:
        checkpoints.remove()
    return Model(contents)


def _load(
    options: FitOptions, settings: TrainSettings, checkpoints: Checkpoints
) -> tuple[TrainingJob, LoadSummary, LevelChange | None]:
    """Read and split the table. Its whole matrix is freed on return, unless the job needs it."""
    if earlier := current().on_first(checkpoints.newest_identity) if options.resume else {}:
        settings = earlier_settings(settings, earlier)
    with open_table(options.table, options.reading, settings.threads) as source:
        data = load_training_data(source, options, settings, v1_columns(earlier, source.names))
    data, ending = without_sudden_ending(data, settings)
    label, has_valid = data.encoding.label, options.valid is not None
    metric = choose_metrics(label.task, settings.metric)[0]
    if options.threshold is not None:
        require_two_classes(label.task)
    if has_valid:
        if data.texts:  # the other table is then read with their scores
            scores = TextScores(data, [data.rows], 0, settings)
            rows = scores.applied(0, data.rows)
            data = replace(data, encoding=scores.encoding, rows=rows, texts=())
        with open_table(options.valid, options.reading, settings.threads) as source:
            held_out, notes, warnings, _ = read_labelled(
                source, data.encoding, settings.threads, True, data.identity_columns
            )
        data.summary.notes.extend(notes)
        data.summary.warnings.extend(warnings)
        validation = one_split(data.rows, held_out, "those given as --valid")
    else:
        validation = make_folds(data, fold_count(settings, label, data.rows), settings.seed)
    if checkpoints.path is not None:
        # What the user's callbacks do may have changed unseen, but not between torchrun's restarts.
        restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
        identity = identify(settings, data, metric, validation.held_out if has_valid else None)
        checkpoints.open(identity, options.resume, auto_resume=restarts or not settings.callbacks)
    settings = replace(settings, refit=settings.refit and not has_valid)
    return make_job(data, validation, settings, checkpoints), data.summary, ending


def _memory_note(limit: int | None) -> list[str]:
    if limit is None or (used := own_memory()) <= limit:
        return []
    return [
        f"The process takes {used / 1e6:,.0f} MB before training, and --memory-limit is "
        f"{limit / 1e6:,g} MB. Only large arrays can go to disk, so it will stay above the limit."
    ]


def _call_text(options: FitOptions) -> str:
    """Return the call to `fit` as it might have been typed, for the report."""
    arguments, parts = {**vars(options), **options.reading}, []
    del arguments["reading"], arguments["columns"]
    for name, value in arguments.items():
        default = (fit.__kwdefaults__ or {}).get(name)
        if value is not default and not (isinstance(value, str) and value == default):
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            is_frame = name in ("table", "valid", "like") and not isinstance(value, str)
            parts.append(f"{name}=<{type(value).__name__}>" if is_frame else f"{name}={value!r}")
    return f"gradwood.fit({', '.join(parts)})"
