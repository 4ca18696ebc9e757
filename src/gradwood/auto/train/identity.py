"""What makes one training job differ from another, in words that a refused resume can quote."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace

import numpy as np

from gradwood.auto.data.dataset import Rows
from gradwood.auto.data.load import Prepared
from gradwood.auto.options.request import Request
from gradwood.loop import Callback
from gradwood.matrix.forms import blocks
from gradwood.matrix.sparse import SparseRows

# These never change the model, so a run may resume with others.
_INCIDENTAL = ("threads", "device", "verbosity", "validate_parameters")
_SINCE_VERSION_2 = ("min_level_rows", "race", "hide_categories", "refit", "positive")
DEFAULTS = "the version of the defaults"


def as_it_began(request: Request, job: Mapping[str, str]) -> Request:
    """Return the request under the defaults of the version 1 checkpoint that has this job."""
    if request.positive is not None:
        return request
    is_same_task = request.task is None and job.get("task") in ("multiclass", "regression")
    task = job["task"] if is_same_task else request.task
    return replace(request, task=task, min_level_rows=1, refit=False, version=1)


def columns_of(job: Mapping[str, str], names: Iterable[str]) -> dict[str, bool]:
    """Return whether each column that the job used was categorical."""
    kinds = {name: job.get(f"column {name!r}") for name in names}
    return {name: it == "categories" for name, it in kinds.items() if it not in (None, "left out")}


def identify(
    request: Request,
    prepared: Prepared,
    metric: str,
    valid: Rows | None,
    callbacks: Sequence[Callback],
) -> dict[str, str]:
    """Causes come before their effects, since the first difference is the one that is named."""
    encoding = prepared.encoding
    asked = {field.name: getattr(request, field.name) for field in fields(request)}
    asked |= {"task": encoding.label.task, "metric": metric}
    asked["positive"] = encoding.positive_class
    if (version := asked.pop("version")) < 2:
        asked = {name: value for name, value in asked.items() if name not in _SINCE_VERSION_2}
    else:
        asked[DEFAULTS] = version
    asked["time_limit"] = None if request.time_limit is None else "set"
    asked = {**asked.pop("parameters"), **asked.pop("net_parameters"), **asked}
    columns = {feature.column: feature.categorical for feature in encoding.schema.features}
    facts = {
        "the target": repr(encoding.label.name),
        **{name: value for name, value in asked.items() if name not in _INCIDENTAL},
        "the list of callbacks": [type(it).__name__ for it in callbacks if it.every_worker] or None,
        "the column of weights": encoding.weight,
        "the column of groups": prepared.group_column,
        "the column of times": prepared.time_column,
        **{f"column {name!r}": "left out" for name in prepared.left_out},
        "the data's number of rows": f"{prepared.total_rows:,}",
        **{f"column {name!r}": "categories" if it else "numbers" for name, it in columns.items()},
        "the data's checksum": prepared.fingerprint,
        "the checksum of the data in --valid": None if valid is None else _checksum(valid),
    }
    return {name: str(value) for name, value in facts.items() if value is not None}


def _checksum(rows: Rows) -> str:
    checksum = 0
    for _, block in blocks(rows.x):
        for array in block[:3] if isinstance(block, SparseRows) else [block]:
            checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    for field in (rows.labels, rows.weights, rows.queries):
        if field is not None:
            checksum = zlib.crc32(np.ascontiguousarray(field).data, checksum)
    return f"{checksum:08x}"
