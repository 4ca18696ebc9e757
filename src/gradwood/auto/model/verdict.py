"""Says in plain words how a model compares with a constant guess."""

import math
from collections.abc import Mapping, Sequence

from gradwood.auto.data.baseline import Baseline
from gradwood.auto.data.encoder import Encoding
from gradwood.auto.model.evaluation import display_name
from gradwood.report import Score, format_number

_BARELY = 0.02  # of the constant guess's score


def verdict(
    scores: Sequence[Score], noise: float, rows: str, encoding: Encoding, baseline: Baseline
) -> list[str]:
    """Return a sentence on the first score, and simpler ones on accuracy and error.

    `noise` is the lead that chance could give, and `rows` a phrase such as "69 held-out rows".
    """
    sentences = [_comparison(scores[0], noise, rows)]
    for name, model, constant, _ in scores:
        if name in ("error", "merror"):
            sentences.append(
                f"It is right {_percent(1 - model)} of the time; always guessing the commonest "
                f"class is right {_percent(1 - constant)} of the time."
            )
        elif name == "mae":
            guess = "median" if name in baseline.by_metric else "mean"
            sentences.append(
                f"It is off by {format_number(model)} on average; always guessing the {guess} is "
                f"off by {format_number(constant)}."
            )
    if encoding.label.task == "binary":
        sentences.append(f"The positive class is {encoding.positive_class!r}.")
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
    best = min(forecasts, key=forecasts.__getitem__)
    if forecasts[best] <= score.model:
        return [f"Simply repeating {best} wins: {figures}."]
    return [f"It beats repeating an earlier value: {figures}."]
