"""Says in plain words how a model compares with a constant guess."""

import math
from collections.abc import Mapping, Sequence

from gradwood.auto.data.baseline import Baseline
from gradwood.auto.data.encoder import Encoding
from gradwood.auto.model.scores.evaluation import display_name
from gradwood.auto.model.scores.thresholds import Decision
from gradwood.auto.options.threshold import ThresholdRule
from gradwood.report import Score, format_number
from gradwood.tables.values.wording import counted

_BARELY = 0.02  # of the constant guess's score


def verdict(
    scores: Sequence[Score],
    noise: float,
    rows: str,
    encoding: Encoding,
    baseline: Baseline,
    decision: Decision | None,
) -> list[str]:
    """Return a sentence on the first score, and simpler ones on accuracy and error.

    `noise` is the lead that chance could give, and `rows` a phrase such as "69 held-out rows".
    """
    sentences = [_comparison(scores[0], noise, rows)]
    is_rare = decision is not None and decision.curve.is_rare  # accuracy would mislead
    if decision is not None and (is_rare or decision.threshold is not None):
        sentences += decision_verdict(decision, encoding.positive_class)
    for name, model, constant, _ in scores:
        if name in ("error", "merror") and not is_rare:
            sentences.append(
                f"It is right {_percent(1 - model)} of the time; always guessing the commonest "
                f"class is right {_percent(1 - constant)} of the time."
            )
        elif name == "concordance" and not math.isnan(model):
            sentences.append(
                f"Of two rows, it tells which has the event first {_percent(model)} of the time."
            )
        elif name == "mae" and encoding.exposure is None:
            guess = "median" if name in baseline.by_metric else "mean"
            sentences.append(
                f"It is off by {format_number(model)} on average; always guessing the {guess} is "
                f"off by {format_number(constant)}."
            )
    if encoding.label.task == "binary":
        sentences.append(f"The positive class is {encoding.positive_class!r}.")
    return sentences


def decision_verdict(decision: Decision, positive: object) -> list[str]:
    """Say what the likeliest rows hold, what is caught, and what another threshold would catch."""
    curve, total = decision.curve, decision.curve.caught[-1]
    if not total:
        return []

    def outcome(caught: float, false_alarms: float) -> str:
        alarms = counted(round(false_alarms), "false alarm")
        return f"{caught:,.0f} of the {total:,.0f} ({caught / total:.0%}), with {alarms}"

    tenth, threshold = curve.top(0.1), decision.threshold
    how = (
        "Predicting the likelier label"
        if threshold is None
        else f"At its threshold of {threshold:.3g}, it"
    )
    sentences = [
        f"The tenth of the rows that it ranks highest has {tenth:.0%} of all that are "
        f"{positive!r}: {10 * tenth:.1f} times the usual rate.",
        f"{how} catches {outcome(decision.caught, decision.false_alarms)}.",
    ]
    if threshold is None and curve.false_alarms[-1]:
        better = curve.choose(ThresholdRule("f1"))
        if curve.at(better)[0] > decision.caught:
            sentences.append(
                f"--threshold f1, which is {better:.3g}, would catch {outcome(*curve.at(better))}."
            )
    return sentences


def _comparison(score: Score, noise: float, rows: str) -> str:
    name, model, constant, higher_is_better = score
    if math.isnan(lead := score.lead):
        return f"The {display_name(name)} is not defined on the {rows}."
    figures = f"{display_name(name)} {format_number(model)} against {format_number(constant)}"
    if lead and abs(lead) <= noise:
        return (
            f"On {rows}, gradwood can't tell the model from a constant guess: {figures}, a gap "
            "within the noise."
        )
    if lead <= 0:
        return f"On {rows}, the model does no better than a constant guess: {figures}."
    has_zero = not name.startswith(("gamma-nloglik", "tweedie"))  # or else shares of it mislead
    if has_zero and not higher_is_better and 0 <= model < constant < math.inf:
        figures += f", {_percent(lead / constant)} lower"
    judgement = "barely beats" if has_zero and lead < _BARELY * abs(constant) else "beats"
    return f"On {rows}, the model {judgement} a constant guess: {figures}."


def _percent(share: float) -> str:
    return "over 99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def forecast_verdict(score: Score, forecasts: Mapping[str, float]) -> list[str]:
    """Return a sentence on how the model compares with repeating an earlier value."""
    if not forecasts:
        return []
    figures = ", and ".join(f"{name} {format_number(it)}" for name, it in forecasts.items())
    figures = f"the model has {display_name(score.name)} {format_number(score.model)}, {figures}"
    leads = {name: score._replace(constant=it).lead for name, it in forecasts.items()}
    if leads[best := min(leads, key=leads.__getitem__)] <= 0:
        return [f"Simply repeating {best} wins: {figures}."]
    return [f"It beats repeating an earlier value: {figures}."]
