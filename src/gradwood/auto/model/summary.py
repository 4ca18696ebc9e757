"""Describes a model as plain data: for `inspect`, the notebook and the report."""

import platform
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradwood import __version__
from gradwood.auto.data.dataset import Rows
from gradwood.auto.data.survival import hazard_steps
from gradwood.auto.model import explanations, output_columns
from gradwood.auto.model.gw_file import Contents, TrainingRecord
from gradwood.auto.model.lightgbm_file import library_of
from gradwood.auto.model.members.blend import Blend
from gradwood.auto.model.members.trees import TrialRecord
from gradwood.auto.model.scores.evaluation import (
    ScoredSample,
    ScoreRecord,
    display_name,
    scores_from_json,
)
from gradwood.auto.model.scores.thresholds import Decision
from gradwood.auto.model.scores.verdict import forecast_verdict, verdict
from gradwood.auto.options.log import without_examples
from gradwood.auto.options.tasks import TASKS
from gradwood.matrix.forms import feature_values, to_host
from gradwood.report import (
    ColumnReading,
    Effect,
    Lift,
    Predictions,
    Report,
    Score,
    Times,
    TrialLine,
    Word,
    render_page,
)
from gradwood.runtime.arrays import Array
from gradwood.runtime.files import StrPath, atomic_writer
from gradwood.tables.schema.kinds.text import TextColumn
from gradwood.tables.values.wording import counted

_MAX_EFFECTS = 6
_LIFT_SHARES = 0.01, 0.02, 0.05, 0.1, 0.2, 0.5
# SHAP's time goes as rows times nodes. This budget is about a third of a second.
_SHAP_BUDGET, _SHAP_ROWS = 30_000_000, (50, 1000)
_MARGIN_NAMES = {"exp": "the logarithm of the prediction", "identity": "the prediction"}


def sample_of(
    contents: Contents, rows: Rows, outputs: Array, time: tuple[str, bool] | None = None
) -> ScoredSample:
    """`time` names the column that the rows were split by, and says whether it has dates."""
    work = _SHAP_BUDGET
    if trees := contents.blend.trees:
        model = trees.model
        work = sum(len(tree.nodes) for tree in model.trees) + model.n_outputs * model.n_features
    size = int(np.clip(_SHAP_BUDGET // work, *_SHAP_ROWS))
    times = time and Times(*time, rows.columns["times"])
    shap_rows = Rows(rows.x, rows.labels).sample(size)
    return ScoredSample(rows.without_features(), outputs, shap_rows, times=times)


def score_facts(scores: Mapping[str, ScoreRecord], verdict: list[str]) -> dict[str, Any]:
    name, first = next(iter(scores.items()))
    facts = {"metric": name, "score": first["model"], "constant_score": first["constant"]}
    return {**facts, "scores": {name: {**scores[name]} for name in scores}, "verdict": verdict}


def facts(contents: Contents) -> dict[str, Any]:
    """Return what `inspect` shows, ready for JSON."""
    label, blend, training = contents.encoding.label, contents.blend, contents.training
    columns = _columns(contents)
    facts = {
        "task": label.task,
        "target": label.name,
        "classes": list(label.classes) or None,
        "positive": contents.encoding.positive_class,
        "threshold": contents.threshold,
        "columns": {column.name: column.kind for column in columns},
        "column_details": {column.name: column.detail for column in columns},
        "importance": _importance(contents),
        "kind": blend.kind,
        "objective": TASKS[label.task].objectives[0],
        "rounds": 0,
        "trees": 0,
        **_describe(blend)[1],
        "parameters": _settings(blend),
        "words": {name: [it._asdict() for it in words] for name, words in _words(contents).items()},
    }
    if training is None:
        return facts
    return facts | {
        "rows": training.rows,
        "held_out_rows": training.held_out_rows,
        "validation": training.validation,
        **score_facts(training.scores, _verdict(contents, training)),
        "forecasts": dict(training.forecasts),
        "warnings": list(training.warnings),
    }


def make_report(contents: Contents, figures: bool = True) -> Report:
    """The `figures` need rows, so they are left out if the contents have no sample."""
    label, blend, training = contents.encoding.label, contents.blend, contents.training
    columns, _ = explanations.used_columns(contents.encoding.schema)
    task = f"{label.task} ({len(label.classes):,} classes)" if label.classes[2:] else label.task
    sizes = [counted(len(columns), "column"), _describe(blend)[0]]
    library = library_of(blend.trees.model) if blend.trees else ""
    report = Report(
        title=f"Predicting {label.name}" if training else f"A model from {library}",
        subtitle=" · ".join([task, *([counted(training.rows, "row")] if training else []), *sizes]),
        importance=_importance(contents),
        importance_caption=blend.first.importance_caption,
        columns=_columns(contents),
        words=_words(contents),
        notes=without_examples(contents.notes),
        parameters={name: str(value) for name, value in _settings(blend).items()},
    )
    if training is None:
        return report
    caveat = "The held-out rows also guided the training, which flatters the score a little."
    report = replace(
        report,
        lift=_lift(contents),
        verdict=[
            *with_decision_first(_verdict(contents, training), contents.decision),
            f"{training.validation} {caveat}",
        ],
        scores=for_display(scores_from_json(training.scores)),
        warnings=training.warnings,
        curve_metric=display_name(training.curve_metric),
        curves={name: curve for name, curve in blend.first.curves.items() if curve},
        rounds=blend.first.rounds,
        curve_unit=blend.first.curve_unit,
        trials=[_trial_line(trial) for trial in (blend.trees.trials if blend.trees else ())],
    )
    sample = figures and contents.sample
    return _with_figures(report, contents, sample) if sample else report


def write_report(report: Report, path: StrPath, command: str) -> None:
    names = ("numpy", "llvmlite", "duckdb", "pyarrow")
    versions = {"gradwood": __version__, "Python": platform.python_version()}
    versions |= {name: sys.modules[name].__version__ for name in names if name in sys.modules}
    html = render_page(replace(report, command=command, versions=versions))
    with atomic_writer(path) as stream:
        stream.write(html.encode(errors="replace"))


def for_display(scores: Sequence[Score]) -> list[Score]:
    return [score._replace(name=display_name(score.name)) for score in scores]


def _verdict(contents: Contents, training: TrainingRecord) -> list[str]:
    scores = scores_from_json(training.scores)
    noise = np.inf if training.noise is None else training.noise
    rows = counted(training.held_out_rows, "held-out row")
    first, *others = verdict(
        scores, noise, rows, contents.encoding, training.baseline, contents.decision
    )
    return [first, *forecast_verdict(scores[0], training.forecasts), *others]


def with_decision_first(sentences: list[str], decision: Decision | None) -> list[str]:
    """For a rare class, lead with what is caught rather than with a loss."""
    if decision is None or not decision.curve.is_rare:
        return sentences
    first, *others, positive = sentences
    return [*others, first, positive]


def _lift(contents: Contents) -> Lift | None:
    if (decision := contents.decision) is None or not decision.curve.is_rare:
        return None
    curve, name = decision.curve, str(contents.encoding.positive_class)
    tops = [(share, curve.top(share)) for share in _LIFT_SHARES]
    in_use = decision.caught, decision.false_alarms
    return Lift(
        name, curve.share, tops, np.array(curve.caught), np.array(curve.false_alarms), in_use
    )


def _trial_line(trial: TrialRecord) -> TrialLine:
    return TrialLine(describe_trial(trial), trial["score"], trial["share"])


def describe_trial(trial: TrialRecord) -> str:
    return (
        " ".join(f"{name}={value}" for name, value in trial["settings"].items()) or "the defaults"
    )


def _words(contents: Contents) -> dict[str, list[Word]]:
    """Return the leading words of each column of text."""
    encoding = contents.encoding

    def word(text: str, score: int, pull: float) -> Word:
        if encoding.label.task == "multiclass":
            return Word(
                text, pull, str(encoding.label.classes[score % len(encoding.label.classes)])
            )
        return Word(text, pull, str(encoding.positive_class) if encoding.label.classes else None)

    columns = (column for column in encoding.schema.columns if isinstance(column, TextColumn))
    return {
        column.name: [word(*each) for each in column.words] for column in columns if column.words
    }


def _with_figures(report: Report, contents: Contents, sample: ScoredSample) -> Report:
    encoding, rows = contents.encoding, sample.shap_rows
    if classes := [str(name) for name in encoding.learnt_classes]:
        predicted = output_columns.probabilities(sample.outputs)
    else:
        predicted = output_columns.predictions(contents, sample.rows.amounts(sample.outputs))
    truth = sample.rows.amounts(sample.rows.labels) + encoding.offset
    task, threshold = encoding.label.task, contents.threshold
    if (durations := sample.rows.durations) is not None:
        report = replace(report, survival=_survival_curves(durations, predicted))
    else:
        predictions = Predictions(truth, predicted, classes, task, sample.times, threshold)
        report = replace(report, predictions=predictions)
    if (trees := contents.blend.trees) is None:
        return report
    values = explanations.contributions(encoding.schema, trees, to_host(rows.x))
    columns, _ = explanations.used_columns(encoding.schema)
    margin = _MARGIN_NAMES.get(trees.predictor.objective.link_name or "", "the log-odds")
    margin += " of the blend's trees" if contents.blend.kind == "blend" else ""
    sizes = np.abs(values[:, :, :-1]).mean(axis=(0, 1))
    largest = [index for index in np.argsort(-sizes)[:_MAX_EFFECTS] if sizes[index] > 0]
    return replace(
        report,
        importance=dict(zip(columns, sizes.tolist(), strict=True)),
        importance_caption=f"How far each column moves {margin} on average: the mean absolute "
        f"SHAP value in {counted(len(rows), 'row')}.",
        effects=[_effect(contents, rows, columns[i], values[:, :, i]) for i in largest],
    )


def _survival_curves(durations: Array, predicted: Array) -> dict[str, tuple[Array, Array]]:
    """Return Kaplan-Meier curves for each quarter of the rows, by their predictions."""
    names, curves = ("lowest quarter", "second", "third", "highest quarter"), {}
    for name, rows in zip(
        names, np.array_split(np.argsort(predicted, kind="stable"), 4), strict=True
    ):
        times, hazards = hazard_steps(durations[rows])
        curves[name] = np.append(0, times), np.append(1, np.cumprod(1 - hazards))
    return curves


def _effect(contents: Contents, rows: Rows, name: str, contributions: Array) -> Effect:
    """Show the output that a column moves most, against the column's feature with most gain."""
    label, features = contents.encoding.label, contents.encoding.schema.features
    gains = contents.blend.first.importance(features)
    indices = [index for index, feature in enumerate(features) if feature.column == name]
    index = max(indices, key=lambda index: gains.get(index, 0))
    if label.task == "multiclass":
        output = int(np.abs(contributions).mean(axis=0).argmax())
    else:
        output = output_columns.main_output(contents)
    towards = "raises the prediction"
    if label.classes:
        favoured = contents.encoding.positive if label.task == "binary" else output
        towards = f"favours {label.name} = {label.classes[favoured]}"
    column = next(column for column in contents.encoding.schema.columns if column.name == name)
    axis = column.axis(features[index])
    values = feature_values(rows.x, index).astype(np.float64) + axis.offset
    return Effect(name, values, contributions[:, output], towards, list(axis.levels), axis.title)


def _settings(blend: Blend) -> dict[str, Any]:
    return blend.parameters | ({"rounds": blend.trees.rounds} if blend.trees else {})


def _columns(contents: Contents) -> list[ColumnReading]:
    used = [ColumnReading(c.name, c.kind, c.describe()) for c in contents.encoding.schema.columns]
    left_out = contents.training.left_out if contents.training else {}
    return [*used, *(ColumnReading(name, "ignored", reason) for name, reason in left_out.items())]


def _describe(blend: Blend) -> tuple[str, dict[str, Any]]:
    """Return a phrase for what the model consists of, and its members' facts."""
    parts, facts = [], dict[str, Any]()
    for member, weight in zip(blend.members, blend.weights, strict=True):
        phrase, of_member = member.describe(weight)
        parts.append(f"{phrase} ({weight:.0%})")
        facts |= of_member
    return phrase if len(parts) == 1 else f"a blend of {' and '.join(parts)}", facts


def _importance(contents: Contents) -> dict[str, float]:
    features = contents.encoding.schema.features
    gains = contents.blend.first.importance(features)
    total, shares = sum(gains.values()), defaultdict[str, float](int)
    for index, gain in gains.items():
        shares[features[index].column] += gain / total if 0 < total < np.inf else 0
    return dict(sorted(shares.items(), key=lambda item: -item[1]))
