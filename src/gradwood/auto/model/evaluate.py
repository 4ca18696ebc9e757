"""Scores a model on a labelled table."""

from dataclasses import replace
from typing import Any

from gradwood.auto.data.encoder import read_labelled
from gradwood.auto.model import summary
from gradwood.auto.model.gw_file import Contents
from gradwood.auto.model.scores.evaluation import Evaluator, scores_to_json
from gradwood.auto.model.scores.segments import score_segments
from gradwood.auto.model.scores.thresholds import Decision
from gradwood.auto.model.scores.verdict import verdict
from gradwood.auto.options.log import note_reading, warn, without_examples
from gradwood.auto.options.reading import Reading, find_columns, open_table
from gradwood.auto.options.tasks import choose_metrics
from gradwood.matrix.forms import to_host
from gradwood.report import Segment
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.runtime.files import StrPath
from gradwood.tables.values.names import fold
from gradwood.tables.values.wording import counted


def evaluate(
    contents: Contents,
    table: Any,
    reading: Reading,
    metric: str | None,
    by: str | None,
    threshold: float | None,
    report: StrPath | None,
) -> dict[str, Any]:
    if (training := contents.training) is None:
        cause = "Another library's model can't be evaluated: it names no target or classes. "
        raise GradwoodError(cause, "Predict with the target in ", Option("keep"), " instead.")
    encoding, blend, baseline = contents.encoding, contents.blend, training.baseline
    task = encoding.label.task
    metrics = choose_metrics(task, next(iter(training.scores)) if metric is None else metric)
    with open_table(table, reading, blend.first.threads) as source:
        also = find_columns(source, () if by is None else str(by), "by")
        rows, notes, warnings, whole = read_labelled(
            source, encoding, blend.first.threads, also=also
        )
    note_reading(notes)
    warn(warnings)
    outputs = blend.predict(to_host(rows.x))
    evaluator = Evaluator(blend.parameters, baseline, encoding.offset, threshold)
    scores, noise = evaluator.evaluate(metrics, rows, outputs)
    decision = Decision.of(rows, outputs, threshold) if task == "binary" else None
    sentences = verdict(scores, noise, counted(len(rows), "row"), encoding, baseline, decision)
    segments = []
    if also:
        categories = {fold(it.column) for it in encoding.schema.features if it.categorical}
        is_category = fold(also[0]) in categories
        segments = score_segments(evaluator, metrics, rows, outputs, whole, also[0], is_category)
    if report is not None:
        sample = summary.sample_of(contents, rows, outputs)
        page = summary.make_report(replace(contents, sample=sample, notes=notes, decision=decision))
        page = replace(
            page,
            verdict=summary.with_decision_first(sentences, decision),
            scores=summary.for_display(scores),
            warnings=without_examples(warnings),
            segments={
                name: [Segment(it["value"], it["rows"], it["score"]) for it in segments]
                for name in also
            },
        )
        summary.write_report(page, report, f"Evaluated on {source.name}")
    facts = summary.score_facts(scores_to_json(scores), sentences)
    facts |= {"by": also[0], "segments": segments} if also else {}
    return {"task": task, "rows": len(rows), **facts, "warnings": warnings}
