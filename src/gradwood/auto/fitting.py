"""`fit`: read, split, train, judge, save."""

import os
import sys
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np

from gradwood.auto import cautions, scores
from gradwood.auto.boosting import Trees, boost
from gradwood.auto.messages import note, warn
from gradwood.auto.model import Model
from gradwood.auto.paths import check_outputs
from gradwood.auto.preparing import Roles, hold_out, prepare
from gradwood.auto.reading import Encoding, Names, Reading, opened, read_labelled
from gradwood.auto.reporting import Trial
from gradwood.auto.rows import Rows
from gradwood.auto.settings import MOST_ROUNDS, Request, read_request, tree_parameters
from gradwood.auto.storage import Contents, Training
from gradwood.auto.tasks import choose_metrics
from gradwood.loop import Callback, CallbackContext, EarlyStopping, Progress
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath

# A gain below this share of the constant guess's score is not worth more rounds.
_LEAST_GAIN = 1e-4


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
    set: Mapping[str, Any] | None = None,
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
    request = read_request(set or {}, task, metric, seed, threads)
    roles = Roles(target, drop, categorical, weight, query, split_by, time)
    if valid is not None and (split_by is not None or time is not None):
        raise GradwoodError(
            "--valid gives the held-out rows, so --split-by and --time have nothing to choose. "
            "Use one or the other."
        )
    check_outputs([out, report], [table, valid])

    with opened(table, reading, request.threads) as source:
        prepared = prepare(source, roles, request)
    encoding, left_out, n_rows = prepared.encoding, prepared.left_out, len(prepared.rows)
    notes, warnings = prepared.notes, prepared.warnings
    metrics = choose_metrics(encoding.label.task, request.metric)
    if valid is None:
        training, held_out, validation = hold_out(prepared, request.seed)
    else:
        with opened(valid, reading, request.threads) as source:
            held_out, more_notes, more_warnings = read_labelled(source, encoding, request.threads)
        notes, warnings = [*notes, *more_notes], [*warnings, *more_warnings]
        training, validation = prepared.rows, "The held-out rows are those given as --valid."
    del prepared  # frees the whole matrix, now that it has been divided
    parameters = tree_parameters(request, encoding.label, encoding.schema.features, training)
    constant = scores.constant_guess(encoding.label, training, parameters.get("quantile_alpha", ()))
    note(notes)
    warn(warnings)

    trees = _train(training, held_out, encoding, request, parameters, metrics[0], constant)
    if trees.data.n_rounds == request.rounds == MOST_ROUNDS:
        notes.append("The score was still improving at the last round. --set rounds=N allows more.")
        note(notes[-1:])
    outputs = trees.predict(held_out.x)
    found = scores.score(metrics, parameters, held_out, outputs, constant)
    doubts = _doubts(training, held_out, encoding, trees)
    warn(doubts)

    record = Training(
        n_rows, len(held_out), validation, found, constant, left_out, [*warnings, *doubts]
    )
    contents = Contents(encoding, trees, record)
    model = Model(contents, Trial.of(contents, held_out, outputs, found, "held-out row"), notes)
    if out is not None:
        model.save(out)
    if report is not None:
        model.report(report, command=_call_text(arguments))
    return model


def _train(
    training: Rows,
    held_out: Rows,
    encoding: Encoding,
    request: Request,
    parameters: Mapping[str, Any],
    metric: str,
    constant: list[float],
) -> Trees:
    guesses = np.tile(np.array(constant, np.float32), (len(held_out), 1))
    (start,) = scores.score([metric], parameters, held_out, guesses, constant)
    if not np.isfinite(start.constant):
        raise GradwoodError(
            f"The metric {metric} is not defined on the held-out rows. Choose another --metric."
        )
    least_gain = _LEAST_GAIN * abs(start.constant)
    callbacks: list[Callback] = [EarlyStopping(request.patience, least_gain, restore_best=True)]
    if sys.stderr is not None and sys.stderr.isatty():
        callbacks.append(_Bar(f"held-out {scores.plain_name(metric)}"))
    categorical = [feature.categorical for feature in encoding.schema.features]
    return boost(
        training,
        held_out,
        categorical,
        parameters,
        metric,
        request.rounds,
        callbacks,
        request.threads,
    )


class _Bar(Progress):
    """Shows only the score that stops training, so that it fits a narrow terminal."""

    def __init__(self, name: str) -> None:
        super().__init__(unit="round")
        self._name = name

    def write(self, context: CallbackContext, steps: int, scores: dict[str, float]) -> None:
        shown = {} if context.val_loss is None else {self._name: context.val_loss}
        super().write(context, steps, shown)


def _doubts(training: Rows, held_out: Rows, encoding: Encoding, trees: Trees) -> list[str]:
    classes, features = encoding.label.classes, encoding.schema.features
    return [
        *cautions.likely_leaks(training, held_out, features, trees.gains, len(classes)),
        *cautions.shared_duplicates(training, held_out),
        *cautions.rare_classes(training, held_out, classes),
        *cautions.coarse_labels(training),
        *cautions.few_held_out(held_out),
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
    given = {name: value for name, value in arguments.items() if value is not defaults.get(name)}
    parts = [f"{name}={text(name, value)}" for name, value in {**given, **keywords}.items()]
    return f"gradwood.fit({', '.join(parts)})"
