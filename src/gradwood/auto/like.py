"""Fills in the options that were left out from an earlier model."""

import os
from dataclasses import replace
from typing import Any

from gradwood.auto.model import gw_file
from gradwood.auto.model.model import Model, contents_of
from gradwood.auto.options.fit_options import FitOptions
from gradwood.auto.options.net import NET_PARAMETERS
from gradwood.runtime.errors import GradwoodError, Option

#: The options that only a model's record of training tells.
_RECORDED = ("split_by", "time", "series", "threshold", "effort", "refit")
_UNSET = {"model": "trees", "effort": "normal", "refit": True, "seed": 0}
_SPLITS = ("valid", "split_by", "time")


def recorded_options(options: FitOptions) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in _RECORDED} | {
        "series": _names(options.series)
    }
    given["threshold"] = None if options.threshold is None else str(options.threshold)
    given |= {name: str(given[name]) for name in ("split_by", "time") if given[name] is not None}
    return {name: value for name, value in given.items() if value not in (_UNSET.get(name), [])}


def like_earlier(options: FitOptions) -> FitOptions:
    """Take the target, columns, roles and settings of `options.like`. Any that are given stay."""
    if not isinstance(like := options.like, Model | str | os.PathLike):
        raise GradwoodError(
            Option("like"), f" is a model or its file, not a {type(like).__name__}."
        )
    contents = contents_of(like) if isinstance(like, Model) else gw_file.load(like, None)
    if (training := contents.training) is None:
        raise GradwoodError(Option("like"), " needs a model that gradwood trained on a table.")
    encoding, settings, event = (
        contents.encoding,
        contents.blend.parameters,
        contents.encoding.event,
    )
    earlier = {name: training.options[name] for name in _RECORDED if name in training.options}
    if any(getattr(options, name) is not None for name in _SPLITS):  # the folds are then others
        earlier = {name: it for name, it in earlier.items() if name not in (*_SPLITS, "series")}
    if "time" not in earlier and options.time is None:
        settings.pop("trend", None)
    changes_split = options.effort != "normal" or any(
        getattr(options, it) is not None for it in _SPLITS
    )
    for name in ("folds", "mix") if changes_split else ("mix",) * ("folds" in (options.set or {})):
        settings.pop(name, None)
    metric = settings.pop("eval_metric", None)
    if options.metric is not None or options.task is not None:
        settings.pop("objective", None)
    if options.model == "net":
        settings = {name: value for name, value in settings.items() if name in NET_PARAMETERS}
    earlier |= {
        "target": encoding.label.name,
        "task": encoding.label.task,
        "positive": event.label.classes[event.positive] if event else encoding.positive_class,
        "weight": encoding.weight,
        "query": encoding.query,
        "exposure": encoding.exposure and encoding.exposure.name,
        "event": event and event.label.name,
        "metric": metric,
        "model": contents.blend.kind,
        "seed": settings.pop("seed", 0),
    }
    settings.pop("device", None)  # which belongs to the machine
    unset = {
        name: it for name, it in earlier.items() if getattr(options, name) in (_UNSET.get(name), ())
    }
    used = [column for column in encoding.schema.columns if column.is_used]
    if options.drop:
        used = [column for column in used if column.name not in _names(options.drop)]
    categorical = [it.name for it in used if it.features and it.features[0].categorical]
    text = [column.name for column in used if column.kind == "text"]
    return replace(
        options,
        **unset,
        set={**settings, **(options.set or {})},
        categorical=[*_names(options.categorical), *categorical],
        text=[*_names(options.text), *text],
        columns=[
            *(column.name for column in used),
            *_names(options.categorical),
            *_names(options.text),
        ],
    )


def _names(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names]
