"""What a model stores about its training: scores, threshold, intervals and profile."""

import math
from dataclasses import replace

import numpy as np

from gradwood.auto.checks.naive_forecasts import naive_forecasts
from gradwood.auto.data.dataset import Rows
from gradwood.auto.model.gw_file import TrainingRecord
from gradwood.auto.model.members.blend import Blend
from gradwood.auto.model.monitor.profile import EXPOSURE, Histogram, Profile
from gradwood.auto.model.scores.evaluation import scores_to_json
from gradwood.auto.model.scores.thresholds import Decision, DecisionCurve
from gradwood.auto.options.log import without_examples
from gradwood.auto.options.tasks import choose_metrics
from gradwood.auto.options.threshold import FOR_METRIC, parse_threshold
from gradwood.auto.prepare.load import LoadSummary
from gradwood.auto.train.job import TrainingJob
from gradwood.matrix.forms import to_host
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, Option

_PROFILE_ROWS, _PROFILE_CELLS, _PREDICTED_ROWS = 20_000, 2_000_000, 2000


def decision_of(
    job: TrainingJob, given: object, outputs: Array
) -> tuple[Decision | None, list[str]]:
    """Choose the threshold out of fold. If none will do, warn rather than lose the model."""
    if job.encoding.label.task != "binary":
        return None, []
    rows, threshold, warnings = job.validation.held_out, None, []
    if (given := FOR_METRIC.get(job.settings.metric or "") if given is None else given) is not None:
        try:
            threshold = DecisionCurve.of(rows, outputs).choose(parse_threshold(given))
        except GradwoodError as error:
            warnings = [f"{error.spelled(Option.as_flag)} The model predicts the likelier label."]
    return Decision.of(rows, outputs, threshold), warnings


def profile_of(job: TrainingJob, blend: Blend, outputs: Array) -> Profile:
    features, rows = list(job.encoding.schema.features), (job.refit or job.validation).training
    size = int(np.clip(_PROFILE_CELLS // len(features), 1000, _PROFILE_ROWS))
    sample = Rows(rows.x, rows.labels, exposures=rows.exposures, shard=rows.shard).sample(size)
    learnt = blend.predict(to_host(sample.sample(_PREDICTED_ROWS).x))
    gains, has_classes = blend.first.importance(features), job.encoding.label.task == "multiclass"
    if job.timeline and (time := job.timeline.feature) is not None:  # it moves on as a date does
        features[time] = replace(features[time], date_part="elapsed")
    profile = Profile.of(to_host(sample.x), features, gains, [outputs, learnt], has_classes)
    if (column := job.encoding.exposure) and sample.exposures is not None:
        values = sample.exposures.astype(np.float32)
        profile.columns[column.name] = Histogram.of(values, EXPOSURE, column.features[0])
    return profile


def record_of(
    job: TrainingJob,
    outputs: Array,
    decision: Decision | None,
    loaded: LoadSummary,
    warnings: list[str],
) -> TrainingRecord:
    held_out, metrics = (
        job.validation.held_out,
        choose_metrics(job.encoding.label.task, job.settings.metric),
    )
    evaluator = replace(job.evaluator, threshold=decision.threshold if decision else None)
    scores, noise = evaluator.evaluate(metrics, held_out, outputs)
    refitted = f" The saved model was then refitted on all {loaded.n_rows:,} rows."
    return TrainingRecord(
        rows=loaded.n_rows,
        held_out_rows=len(held_out),
        validation=job.validation.description + (refitted if job.refit else ""),
        scores=scores_to_json(scores),
        noise=noise if math.isfinite(noise) else None,
        curve_metric=job.metric,
        left_out=loaded.left_out,
        warnings=without_examples(loaded.warnings) + warnings,
        constant=list(job.baseline.default),
        constants=dict(job.baseline.by_metric),
        forecasts=naive_forecasts(job, metrics[0]),
    )
