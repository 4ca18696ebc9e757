"""What tells one training run from another, in words that a refused resume can quote."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gradwood.auto.data.dataset import Rows
from gradwood.auto.options.settings import TrainSettings
from gradwood.auto.prepare.load import TrainingData
from gradwood.boost.params.identity import INCIDENTAL
from gradwood.matrix.forms import blocks
from gradwood.matrix.sparse import SparseRows

_SINCE_VERSION_2 = ("min_level_rows", "race", "hide_categories", "refit", "positive")
VERSION_KEY = "the version of the defaults"  # which version 1 lacks


def earlier_settings(settings: TrainSettings, identity: Mapping[str, str]) -> TrainSettings:
    """Return the settings under the defaults of the checkpoint with this identity."""
    if VERSION_KEY in identity:
        return replace(settings, version=2) if identity[VERSION_KEY] == "2" else settings
    if settings.positive is not None:
        return settings
    is_inferred = settings.task is None and identity.get("task") in ("multiclass", "regression")
    task = identity["task"] if is_inferred else settings.task
    return replace(settings, task=task, min_level_rows=1, refit=False, version=1)


def v1_columns(identity: Mapping[str, str], names: Iterable[str]) -> dict[str, bool]:
    """Return whether each column that a version 1 run used was categorical."""
    if VERSION_KEY in identity:
        return {}
    kinds = {name: identity.get(f"column {name!r}", "left out") for name in names}
    return {name: kind == "categories" for name, kind in kinds.items() if kind != "left out"}


def identify(
    settings: TrainSettings, data: TrainingData, metric: str, valid: Rows | None
) -> dict[str, str]:
    """Causes come before their effects, since the first difference is the one that is named."""
    encoding, label, features = data.encoding, data.encoding.label, data.encoding.schema.features
    given: dict[str, Any] = vars(settings) | {"task": label.task, "metric": metric}
    given |= {"positive": encoding.positive_class, "time_limit": settings.time_limit and "set"}
    callbacks = [type(c).__name__ for c in given.pop("callbacks") if c.every_worker]
    if (version := given.pop("version")) < 2:
        given = {name: value for name, value in given.items() if name not in _SINCE_VERSION_2}
    else:
        given[VERSION_KEY] = version
    given = {**given.pop("parameters"), **given.pop("net_parameters"), **given}
    series = data.timeline.series if data.timeline and version > 2 else ()
    facts = {
        "the target": repr(label.name),
        **{name: value for name, value in given.items() if name not in ("threads", *INCIDENTAL)},
        "the list of callbacks": callbacks or None,
        "the column of weights": encoding.weight,
        "the column of exposures": encoding.exposure and encoding.exposure.name,
        "the column of groups": data.group_column,
        "the column of times": data.time_column,
        "the columns of series": [features[index].column for index in series] or None,
        **{f"column {name!r}": "left out" for name in data.summary.left_out},
        "the data's number of rows": f"{data.rows.total:,}",
        **{f"column {f.column!r}": "categories" if f.categorical else "numbers" for f in features},
        "the data's checksum": data.fingerprint,
        "the checksum of the data in --valid": None if valid is None else _checksum(valid),
    }
    return {name: str(value) for name, value in facts.items() if value is not None}


def _checksum(rows: Rows) -> str:
    checksum = 0
    for _, block in blocks(rows.x):
        for array in block[:3] if isinstance(block, SparseRows) else [block]:
            checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    for column in (rows.labels, rows.weights, rows.queries):
        if column is not None:
            checksum = zlib.crc32(np.ascontiguousarray(column).data, checksum)
    return f"{checksum:08x}"
