"""Fills in the options that were left out from an earlier model."""

import os
from dataclasses import replace
from typing import Any

from gradwood.auto.data.encoder import Encoding
from gradwood.auto.model import gw_file
from gradwood.auto.model.gw_file import Contents
from gradwood.auto.model.model import Model, contents_of
from gradwood.auto.options.fit_options import DEFAULTS, FitOptions
from gradwood.auto.options.net import NET_PARAMETERS, is_for_a_net
from gradwood.auto.options.settings import TIME_PARAMETERS
from gradwood.boost.params.table import PARAMETERS
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.tables.values.names import fold

#: The options that only a model's record of training tells.
_RECORDED = ("split_by", "time", "series", "threshold", "effort", "refit")
_SPLITS = ("valid", "split_by", "time")
_OF_THE_MACHINE_OR_DATA = ("device", "num_class")


def recorded_options(options: FitOptions) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in _RECORDED}
    given["series"] = _names(options.series)
    as_text = {name for name in ("split_by", "time", "threshold") if given[name] is not None}
    given |= {name: str(given[name]) for name in as_text}
    return {name: value for name, value in given.items() if value not in (DEFAULTS.get(name), [])}


def like_earlier(options: FitOptions) -> FitOptions:
    """Take the target, columns, roles and settings of `options.like`. Any that are given stay."""
    if not isinstance(like := options.like, Model | str | os.PathLike):
        rule = f" is a model or its file, not a {type(like).__name__}."
        raise GradwoodError(Option("like"), rule)
    contents = contents_of(like) if isinstance(like, Model) else gw_file.load(like, None)
    if (training := contents.training) is None:
        raise GradwoodError(Option("like"), " needs a model that gradwood trained on a table.")
    encoding, settings = contents.encoding, _settings_by_name(contents)
    earlier = {name: training.options[name] for name in _RECORDED if name in training.options}
    earlier |= {"target": encoding.label.name, "weight": encoding.weight}
    earlier |= {"model": contents.blend.kind, "seed": settings.pop("seed", 0)}
    target = fold(str(encoding.label.name if options.target is None else options.target))
    if target == fold(encoding.label.name) and options.task in (None, encoding.label.task):
        earlier |= _target_options(encoding) | {"metric": settings.pop("eval_metric", None)}
    else:  # they were chosen for another question
        settings, earlier["threshold"] = {}, None
    if any(
        getattr(options, name) not in (None, earlier.get(name)) for name in (*_SPLITS, "effort")
    ):
        settings = {name: it for name, it in settings.items() if name not in ("folds", "mix")}
    if any(getattr(options, name) is not None for name in _SPLITS):
        earlier = {name: it for name, it in earlier.items() if name not in _SPLITS}
    if options.time is None and "time" not in earlier:
        settings = {name: it for name, it in settings.items() if name not in TIME_PARAMETERS}
        earlier.pop("series", None)
    if (options.set or {}).keys() & {"folds", "pairs", "hide_categories", *PARAMETERS}:
        settings.pop("mix", None)  # which would override them in some folds
    if options.metric is not None:
        settings.pop("objective", None)
    if (kind := options.model or contents.blend.kind) != "blend":
        keeps = is_for_a_net if kind == "net" else lambda name: name not in NET_PARAMETERS
        settings = {name: value for name, value in settings.items() if keeps(name)}

    unused = {target, *map(fold, _names(options.drop))}
    used = [it for it in encoding.schema.columns if it.features and fold(it.name) not in unused]
    categorical, text = _names(options.categorical), _names(options.text)
    return replace(
        options,
        **{name: it for name, it in earlier.items() if getattr(options, name) in (None, ())},
        set={**settings, **(options.set or {})},
        categorical=categorical + [it.name for it in used if it.features[0].categorical],
        text=text + [column.name for column in used if column.kind == "text"],
        columns=[*(column.name for column in used), *categorical, *text],
    )


def _target_options(encoding: Encoding) -> dict[str, Any]:
    event = encoding.event
    return {
        "task": encoding.label.task,
        "positive": event.label.classes[event.positive] if event else encoding.positive_class,
        "query": encoding.query,
        "exposure": encoding.exposure and encoding.exposure.name,
        "event": event and event.label.name,
    }


def _settings_by_name(contents: Contents) -> dict[str, Any]:
    """Constraints are stored by position, and the new table's columns may be in another order."""
    stored, names = contents.blend.parameters, [it.name for it in contents.encoding.schema.features]
    settings = {name: it for name, it in stored.items() if name not in _OF_THE_MACHINE_OR_DATA}
    if signs := settings.get("monotone_constraints"):
        pairs = zip(names, signs, strict=False)
        settings["monotone_constraints"] = {name: sign for name, sign in pairs if sign}
    if groups := settings.get("interaction_constraints"):
        settings["interaction_constraints"] = [[names[at] for at in group] for group in groups]
    return settings


def _names(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names]
