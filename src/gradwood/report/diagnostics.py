"""Turns predictions, learning curves and contributions into figures."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from gradwood.report.content import Effect, Lift, Predictions, Report, Times, Word
from gradwood.report.figures import Bars, Chart, Figure, Heatmap, Series, format_number
from gradwood.runtime.arrays import Array

MAX_POINTS = 400
MAX_BARS = 12
_SKEW = 3.5  # the 99th percentile over the median
_MAX_PERIODS, _MAX_MARKED = 200, 30
MAX_MATRIX_CLASSES = 12


def prediction_figures(predictions: Predictions) -> list[Figure]:
    truth, predicted, classes, task, _, threshold = predictions
    if task == "ranking":
        return [_relevance_by_score(truth, predicted)]
    if not classes:
        return _number_figures(truth, predicted, task == "count")
    truth = truth.astype(np.intp)
    chosen = (
        predicted.argmax(axis=1) if threshold is None else predicted[:, 1] >= np.float32(threshold)
    )
    return [
        _confusion(truth, chosen, classes),
        _roc(truth, predicted, classes),
        _calibration(truth, predicted, classes),
    ]


def precision_recall(lift: Lift) -> Chart:
    flagged = np.maximum(lift.caught + lift.false_alarms, 1e-30)
    # The first few rows' precision is mostly luck, and would stretch the axis.
    shown = flagged >= min(20, flagged[-1] / 100)
    recall, precision = lift.caught[shown] / lift.caught[-1], (lift.caught / flagged)[shown]
    series = [Series(recall, precision, "line", "each threshold")]
    if n_flagged := sum(lift.in_use):
        caught = lift.in_use[0]
        series.append(Series([caught / lift.caught[-1]], [caught / n_flagged], "marked", "in use"))
    series.append(Series([0, 1], [lift.share] * 2, "guide", "chance"))
    caption = "A lower threshold catches more, and more of its alarms are false."
    return Chart(
        "Precision and recall", caption, "share caught (recall)", "alarms that are right", series
    )


def survival_curves(curves: Mapping[str, tuple[Array, Array]]) -> Chart:
    series = []
    for name, (times, shares) in curves.items():
        shown = _subsample(len(times))
        series.append(Series(times[shown], shares[shown], "line", name))
    caption = "Kaplan-Meier curves of rows by their prediction. The further apart, the better."
    return Chart("Survival", caption, "time", "share with no event yet", series)


def over_time(predictions: Predictions, times: Times) -> Chart:
    """Plot means at each time, or in short periods. For classes, plot one's share."""
    truth, predicted, classes, *_ = predictions
    subject = "mean"
    if classes:
        shown = 1 if len(classes) == 2 else _commonest(truth.astype(np.intp), len(classes))[0]
        truth, predicted, subject = (
            truth == shown,
            predicted[:, shown],
            f"share of {classes[shown]}",
        )
    known = ~np.isnan(times.values)
    moments, periods = np.unique(times.values[known], return_inverse=True)
    n_periods = min(len(moments), _MAX_PERIODS // (4 if classes else 1))
    periods = periods * n_periods // max(1, len(moments))
    x, actual, expected = (
        np.bincount(periods, values[known]) / np.bincount(periods)
        for values in (times.values, truth, predicted)
    )
    stroke: Literal["line", "marked"] = "line" if n_periods > _MAX_MARKED else "marked"
    series = [Series(x, actual, stroke, "actual"), Series(x, expected, stroke, "predicted")]
    caption = f"The {subject} in the held-out rows. Each was predicted from earlier rows alone."
    return Chart("Over time", caption, times.name, subject, series, times.are_dates, is_wide=True)


def word_bars(column: str, words: Sequence[Word]) -> Bars:
    favoured = {word.towards for word in words}
    if len(favoured) > 1:
        bars = [(f"{word} → {towards}", pull) for word, pull, towards in words]
        return Bars(column, "Each word is shown with the class that it favours.", bars)
    towards = "raises the prediction" if None in favoured else f"favours {favoured.pop()}"
    bars = sorted(((word, pull) for word, pull, _ in words), key=lambda bar: -bar[1])
    return Bars(column, f"Above zero {towards}.", bars)


def learning_curves(report: Report) -> Chart:
    series = []
    for name, values in report.curves.items():
        shown = _subsample(len(values))
        series.append(Series(shown + 1, np.asarray(values, float)[shown], "line", name))
    heights = np.concatenate([np.asarray(line.y) for line in series])
    span = [np.nanmin(heights), np.nanmax(heights)] if np.isfinite(heights).any() else [0, 1]
    unit = report.curve_unit
    series.append(Series([report.rounds] * 2, span, "guide", f"kept: {unit} {report.rounds:,}"))
    caption = f"Training goes on until the held-out rows stop improving, and keeps the best {unit}."
    return Chart("Learning curves", caption, unit, report.curve_metric, series)


def importance_bars(report: Report) -> Bars:
    ranked = sorted(report.importance.items(), key=lambda item: -item[1])
    caption = report.importance_caption
    if len(ranked) > MAX_BARS:
        caption += f" These are the first {MAX_BARS} of {len(ranked):,} columns."
    return Bars("Importance", caption, ranked[:MAX_BARS])


def effect_figure(effect: Effect) -> Figure:
    name, values, contributions, towards, levels, axis = effect
    missing = np.isnan(values)
    caption = f"Above zero {towards}."
    if levels or len(np.unique(values[~missing])) <= 2:
        name = name if axis == "value" else f"{name}: {axis}"
        distinct, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
        means = np.bincount(groups, contributions) / counts
        commonest = np.argsort(-counts, kind="stable")[:MAX_BARS]
        if len(distinct) > MAX_BARS:
            caption += f" These are its {MAX_BARS} commonest values."
        bars = [(_value_name(distinct[group], levels), float(means[group])) for group in commonest]
        return Bars(name, caption, sorted(bars, key=lambda bar: -bar[1]))
    if missing.any():
        caption += f" Where it is missing: {format_number(contributions[missing].mean())}."
    x, y = values[~missing], contributions[~missing]
    shown = _subsample(len(x))
    zero = Series([x[shown].min(), x[shown].max()], [0, 0], "guide")
    return Chart(name, caption, axis, "contribution", [Series(x[shown], y[shown], "dots"), zero])


def roc_curve(positive: Array, scores: Array) -> tuple[Array, Array]:
    """Return the false and true positive rates at each distinct threshold."""
    _, ranks = np.unique(-scores, return_inverse=True)
    false, true = (np.cumsum(np.bincount(ranks, rows)) for rows in (~positive, positive))
    return np.append(0, false / false[-1]), np.append(0, true / true[-1])


def means_by_rank(scores: Array, outcomes: Array) -> tuple[Array, Array]:
    """Return the mean score and outcome in up to ten equal groups of rows, by rising score."""
    groups = np.array_split(np.argsort(scores, kind="stable"), np.clip(len(scores) // 15, 1, 10))
    return (
        np.array([scores[rows].mean() for rows in groups]),
        np.array([outcomes[rows].mean() for rows in groups]),
    )


def _confusion(truth: Array, chosen: Array, classes: Sequence[str]) -> Heatmap:
    labels = list(classes)
    caption = "Each cell counts rows. Those on the diagonal were predicted correctly."
    if len(classes) > MAX_MATRIX_CLASSES:
        shown = np.sort(_commonest(truth, len(classes))[: MAX_MATRIX_CLASSES - 1])
        position = np.full(len(classes), len(shown))
        position[shown] = np.arange(len(shown))
        truth, chosen = position[truth], position[chosen]
        labels = [*(classes[index] for index in shown), "(others)"]
        caption += f" The {len(classes) - len(shown):,} rarest classes count as one."
    size = len(labels)
    counts = np.bincount(truth * size + chosen, minlength=size * size).reshape(size, size)
    return Heatmap("Confusion matrix", caption, labels, counts.tolist())


def _roc(truth: Array, probabilities: Array, classes: Sequence[str]) -> Chart:
    caption = "The nearer the top left corner, the better. The diagonal is chance."
    shown = [1] if len(classes) == 2 else sorted(_commonest(truth, len(classes))[: Chart.colours])
    if len(classes) > 2:
        which = "Each class" if len(classes) == len(shown) else "Each of the commonest classes"
        caption += f" {which} stands against all the others."
    series = []
    for index in shown:
        positive = truth == index
        if positive.any() and not positive.all():
            false, true = roc_curve(positive, probabilities[:, index])
            name = f"{classes[index]} (area {np.trapezoid(true, false):.3f})"
            points = _subsample(len(false))
            series.append(Series(false[points], true[points], "line", name))
    series.append(Series([0, 1], [0, 1], "guide"))
    return Chart("ROC curve", caption, "false positive rate", "true positive rate", series)


def _calibration(truth: Array, probabilities: Array, classes: Sequence[str]) -> Chart:
    if len(classes) == 2:
        subject = classes[1]
        stated, observed = means_by_rank(probabilities[:, 1], truth == 1)
    else:
        subject = "the predicted class"
        right = probabilities.argmax(axis=1) == truth
        stated, observed = means_by_rank(probabilities.max(axis=1), right)
    caption = f"On the diagonal, the probability given to {subject} is how often it turns out so."
    span = [min(stated.min(), observed.min()), max(stated.max(), observed.max())]
    series = [Series(stated, observed, "marked"), Series(span, span, "guide")]
    return Chart("Calibration", caption, "predicted probability", "observed share", series)


def _number_figures(truth: Array, predicted: Array, are_counts: bool) -> list[Figure]:
    """Most of a skewed target's rows would lie in one corner of plain axes."""
    middle, high = np.quantile(truth, [0.5, 0.99])
    if are_counts or (truth.min() == 0 and np.mean(truth == 0) > 0.25):
        stated, observed = means_by_rank(predicted, truth)
        span = [min(stated.min(), observed.min()), max(stated.max(), observed.max())]
        caption = "Means in equal groups of rows, by prediction. On the diagonal they are right."
        series = [Series(stated, observed, "marked"), Series(span, span, "guide")]
        means = Chart("Mean actual against predicted", caption, "predicted", "actual", series)
        return [means, *(_on_log_axes(truth, predicted)[:1] if middle > 0 else [])]
    if truth.min() >= 0 and high > _SKEW * middle:
        return _on_log_axes(truth, predicted)
    return _residuals(truth, predicted)


def _on_log_axes(truth: Array, predicted: Array) -> list[Figure]:
    floor = truth[truth > 0].min() / (2 if truth.min() == 0 else 1)
    truth, predicted = np.maximum(truth, floor), np.maximum(predicted, floor)
    shown, ratios = _subsample(len(truth)), truth / predicted
    x, (low, high) = predicted[shown], np.quantile(ratios, [0.05, 0.95])
    span = [x.min(), x.max()]
    caption = "On the diagonal the prediction is exact. The axes are logarithmic"
    caption += (
        f", and anything below {format_number(floor)} is drawn there."
        if min(span[0], truth.min()) == floor
        else "."
    )
    actual = [Series(x, truth[shown], "dots"), Series(span, span, "guide")]
    relative = [Series(x, ratios[shown], "dots"), Series(span, [1, 1], "guide")]
    spread = f"Nine in ten lie between {low:.2g} and {high:.2g} times their prediction."
    return [
        Chart("Actual against predicted", caption, "predicted", "actual", actual, is_log=True),
        Chart("Ratios", spread, "predicted", "actual / predicted", relative, is_log=True),
    ]


def _residuals(truth: Array, predicted: Array) -> list[Figure]:
    residuals = truth.astype(float) - predicted
    shown = _subsample(len(truth))
    x = predicted[shown]
    span = [x.min(), x.max()]
    sampled = f" These are {len(x):,} of {len(truth):,} rows." if len(x) < len(truth) else ""
    low, high = np.quantile(residuals, [0.05, 0.95])
    return [
        Chart(
            "Actual against predicted",
            f"On the diagonal the prediction is exact.{sampled}",
            "predicted",
            "actual",
            [Series(x, truth[shown], "dots"), Series(span, span, "guide")],
        ),
        Chart(
            "Residuals",
            f"Nine in ten lie between {format_number(low)} and {format_number(high)}. "
            "A fan means that some predictions are less certain than others.",
            "predicted",
            "actual − predicted",
            [Series(x, residuals[shown], "dots"), Series(span, [0, 0], "guide")],
        ),
    ]


def _relevance_by_score(truth: Array, scores: Array) -> Chart:
    series = [Series(*means_by_rank(scores, truth), "marked")]
    caption = "Rows in equal groups by score. A rising line means that better rows rank higher."
    return Chart("Relevance by score", caption, "score", "mean relevance", series)


def _value_name(value: float, levels: Sequence[str]) -> str:
    if np.isnan(value):
        return "(missing)"
    return levels[int(value)] if levels else f"{value:.7g}"


def _commonest(truth: Array, n_classes: int) -> Array:
    return np.argsort(-np.bincount(truth, minlength=n_classes), kind="stable")


def _subsample(count: int) -> Array:
    """Return at most MAX_POINTS evenly spaced positions, the first and last among them."""
    return np.linspace(0, count - 1, min(count, MAX_POINTS)).round().astype(np.intp)
