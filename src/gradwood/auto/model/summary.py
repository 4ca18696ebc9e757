"""Describes a model as plain data: for `inspect`, the notebook and the report."""

import calendar
import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradwood import __version__
from gradwood.auto.data.dataset import Rows
from gradwood.auto.model import output_columns
from gradwood.auto.model.blend import Members
from gradwood.auto.model.evaluation import finite, plain_name, scores_to_json
from gradwood.auto.model.gw_file import Contents
from gradwood.auto.model.trees import Trees
from gradwood.auto.model.verdict import verdict
from gradwood.auto.options.log import without_examples
from gradwood.auto.options.tasks import TASKS
from gradwood.matrix.forms import feature_values, to_host
from gradwood.report import ColumnReading, Effect, Predictions, Report, Score
from gradwood.runtime.arrays import Array
from gradwood.tables.values.wording import counted

LEADING_COLUMNS = 6
# SHAP's time goes as rows times nodes. This budget is about a third of a second.
_SHAP_BUDGET = 30_000_000
_SHAP_ROWS = 50, 1000
_GAIN_CAPTION = "Each column's share of the gain from the trees' splits."
_SHUFFLE_CAPTION = "Each column's share of how far the predictions move when one is shuffled."


@dataclass(frozen=True)
class Trial:
    """The model's showing on some labelled rows. It is never saved, since it holds rows."""

    truth: Array
    outputs: Array
    sample: Rows  # the few that SHAP explains

    @staticmethod
    def of(contents: Contents, rows: Rows, outputs: Array) -> "Trial":
        work = _SHAP_BUDGET
        if trees := contents.members.trees:
            data = trees.data
            work = sum(len(tree.nodes) for tree in data.trees) + data.n_outputs * data.n_features
        sample = Rows(rows.x, rows.labels).sample(int(np.clip(_SHAP_BUDGET // work, *_SHAP_ROWS)))
        return Trial(rows.labels, outputs, sample)


def training_verdict(contents: Contents) -> list[str]:
    training = contents.training
    assert training is not None
    rows = counted(training.held_out_rows, "held-out row")
    return verdict(training.scores, training.noise, rows, contents.encoding, training.baseline)


def score_facts(scores: Sequence[Score], verdict: list[str]) -> dict[str, Any]:
    return {
        "metric": scores[0].name,
        "score": finite(scores[0].model),
        "constant_score": finite(scores[0].constant),
        "scores": scores_to_json(scores),
        "verdict": verdict,
    }


def facts(contents: Contents) -> dict[str, Any]:
    """Return what `inspect` shows, ready for JSON."""
    label, members, training = contents.encoding.label, contents.members, contents.training
    readings, trees, net = _readings(contents), members.trees, members.net
    found = {
        "task": label.task,
        "target": label.name,
        "classes": list(label.classes) or None,
        "positive": contents.encoding.positive_class,
        "columns": {column.name: column.kind for column in readings},
        "column_details": {column.name: column.detail for column in readings},
        "importance": _importance(contents),
        "kind": members.kind,
        "objective": trees.data.objective if trees else TASKS[label.task].objectives[0],
        "rounds": trees.data.n_rounds if trees else 0,
        "trees": len(trees.data.trees) if trees else 0,
        **({"epochs": net.epochs, "net_weight": members.net_weight} if net else {}),
        "parameters": _settings(members),
    }
    if training is None:
        return found
    return {
        **found,
        "rows": training.rows,
        "held_out_rows": training.held_out_rows,
        "validation": training.validation,
        **score_facts(training.scores, training_verdict(contents)),
        "warnings": list(training.warnings),
    }


def outline(contents: Contents, notes: Sequence[str]) -> Report:
    """Return the parts of a report that need no rows."""
    label, members, training = contents.encoding.label, contents.members, contents.training
    columns, _ = output_columns.feature_owners(contents.encoding.schema)
    task = f"{label.task} ({len(label.classes):,} classes)" if label.classes[2:] else label.task
    sizes = [counted(len(columns), "column"), _make_up(members)]
    report = Report(
        title=f"Predicting {label.name}" if training else "A model from XGBoost",
        subtitle=" · ".join([task, *([counted(training.rows, "row")] if training else []), *sizes]),
        importance=_importance(contents),
        importance_caption=_GAIN_CAPTION if members.trees else _SHUFFLE_CAPTION,
        columns=_readings(contents),
        notes=without_examples(notes),
        parameters={name: str(value) for name, value in _settings(members).items()},
    )
    if training is None:
        return report
    first = members.first
    honesty = "The held-out rows also guided the training, which flatters the score a little."
    return replace(
        report,
        verdict=[*training_verdict(contents), f"{training.validation} {honesty}"],
        scores=_plainly(training.scores),
        warnings=training.warnings,
        curve_metric=plain_name(training.curve_metric),
        curves=first.curves,
        rounds=first.data.n_rounds if isinstance(first, Trees) else first.epochs,
        curve_unit="round" if isinstance(first, Trees) else "epoch",
    )


def with_scores(report: Report, scores: Sequence[Score], verdict: list[str]) -> Report:
    """Put a later evaluation's scores in the place of training's."""
    return replace(report, verdict=verdict, scores=_plainly(scores))


def with_figures(report: Report, contents: Contents, trial: Trial) -> Report:
    encoding = contents.encoding
    if classes := [str(name) for name in encoding.learnt_classes]:
        predicted = output_columns.probabilities(trial.outputs)
    else:
        predicted = output_columns.predictions(contents, trial.outputs)
    truth, is_ranking = trial.truth + encoding.offset, encoding.label.task == "ranking"
    predictions = Predictions(truth, predicted, classes, is_ranking)
    if (trees := contents.members.trees) is None:
        return replace(report, predictions=predictions)
    names, values = output_columns.contributions(
        contents.encoding.schema, trees, to_host(trial.sample.x)
    )
    whose = " of the blend's trees" if contents.members.net else ""
    sizes = np.abs(values[:, :, :-1]).mean(axis=(0, 1))
    leading = [place for place in np.argsort(-sizes)[:LEADING_COLUMNS] if sizes[place] > 0]
    return replace(
        report,
        predictions=predictions,
        importance=dict(zip(names, sizes.tolist(), strict=True)),
        importance_caption=(
            f"How far each column moves {_margin_name(trees)}{whose} on average: the mean "
            f"absolute SHAP value in {counted(len(trial.sample), 'row')}."
        ),
        effects=[_effect(contents, trial, names[place], values[:, :, place]) for place in leading],
    )


def versions() -> dict[str, str]:
    names = ("numpy", "numba", "duckdb", "pyarrow")
    loaded = {name: sys.modules[name].__version__ for name in names if name in sys.modules}
    return {"gradwood": __version__, "Python": platform.python_version(), **loaded}


def _effect(contents: Contents, trial: Trial, column: str, contributions: Array) -> Effect:
    """Show the output that the column moves most, against its feature with the most gain."""
    label, features = contents.encoding.label, contents.encoding.schema.features
    gains = contents.members.gains(features)
    own = [index for index, feature in enumerate(features) if feature.column == column]
    index = max(own, key=lambda index: gains.get(index, 0))
    if label.task == "multiclass":
        output = int(np.abs(contributions).mean(axis=0).argmax())
    else:
        output = output_columns.main_output(contents)
    towards = "raises the prediction"
    if label.classes:
        favoured = contents.encoding.positive if label.task == "binary" else output
        towards = f"favours {label.name} = {label.classes[favoured]}"
    feature = features[index]
    levels = list(feature.categories)
    values, axis = feature_values(trial.sample.x, index).astype(np.float64), "value"
    reading = next(it for it in contents.encoding.schema.columns if it.name == column)
    if reading.ranks:
        names = dict(zip(reading.ranks, reading.categories, strict=True))
        levels = [names.get(rank, "") for rank in range(max(names) + 1)]
    elif reading.kind != "datetime":
        values += reading.offset
    elif (axis := reading.parts[own.index(index)].replace("_", " ")) == "elapsed":
        axis = f"days since {np.datetime64(int(reading.offset // 86400), 'D')}"
    elif axis == "weekday":
        levels = list(calendar.day_name)
    return Effect(column, values, contributions[:, output], towards, levels, axis)


def _settings(members: Members) -> dict[str, Any]:
    rounds = {"rounds": members.trees.data.n_rounds} if members.trees else {}
    return {**members.parameters, **rounds}


def _margin_name(trees: Trees) -> str:
    if trees.link == "exp":
        return "the logarithm of the prediction"
    return "the prediction" if trees.link == "identity" else "the log-odds"


def _readings(contents: Contents) -> list[ColumnReading]:
    used = [ColumnReading(c.name, c.kind, c.describe()) for c in contents.encoding.schema.columns]
    left_out = contents.training.left_out if contents.training else {}
    return [*used, *(ColumnReading(name, "ignored", reason) for name, reason in left_out.items())]


def _make_up(members: Members) -> str:
    if members.trees is None:
        return "a net"
    trees = counted(len(members.trees.data.trees), "tree")
    if members.net is None:
        return trees
    return f"a blend of {trees} ({1 - members.net_weight:.0%}) and a net ({members.net_weight:.0%})"


def _importance(contents: Contents) -> dict[str, float]:
    features = contents.encoding.schema.features
    gains = contents.members.gains(features)
    total = sum(gains.values())
    shares: dict[str, float] = {}
    for index, gain in gains.items():
        column = features[index].column
        shares[column] = shares.get(column, 0) + (gain / total if 0 < total < np.inf else 0)
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def _plainly(scores: Sequence[Score]) -> list[Score]:
    return [score._replace(name=plain_name(score.name)) for score in scores]
