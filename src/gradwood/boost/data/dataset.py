"""What the engine knows of a matrix: its features, fields and bins, and when they last changed."""

from typing import Any, Self

import numpy as np

from gradwood.boost.data import merge_parts
from gradwood.boost.data.batches import BatchedRows
from gradwood.boost.data.bin_cache import MatrixBins
from gradwood.boost.data.convert import Features
from gradwood.boost.data.field_checks import (
    bounds_from_queries,
    bounds_from_sizes,
    check_field,
    float_field,
)
from gradwood.matrix.checksum import Checksum, chained, checksum_of
from gradwood.matrix.forms import take_rows
from gradwood.metrics import Labels
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import Workers, current
from gradwood.trees.binning.binned_matrix import Cuts


class Dataset:
    """The contents of a `DMatrix`. Change them only through the methods, which keep `revision`.

    Among several workers, it holds this worker's rows, and may have none.
    """

    def __init__(self, features: Features) -> None:
        self.features = features
        #: The float fields that are set, read-only. A change replaces the array.
        self.fields: dict[str, Array] = {}
        self.group_bounds: Array | None = None
        self.outer_queries: list[Any] = []  # the first and last qid, if they were given
        self.bins = MatrixBins()
        #: Counts changes, so that a cache can tell in one comparison that it is current.
        self.revision = 0
        self._labels: Labels | None = None
        self._agreed: Workers | None = None  # who has agreed on this revision

    def __getstate__(self) -> dict[str, Any]:
        """A copy's fields are set apart from these, and its workers have yet to agree."""
        return vars(self) | {"fields": dict(self.fields), "_labels": None, "_agreed": None}

    @property
    def n_rows(self) -> int:
        return self.features.x.shape[0]

    @property
    def n_features(self) -> int:
        return self.features.x.shape[1]

    def _changed(self) -> None:
        self.revision += 1
        self._labels = self._agreed = None

    def set_features(self, **parts: Any) -> None:
        """Replace some parts of `features`."""
        self.features = self.features._replace(**parts)
        self._changed()

    def set_info(self, group: Any = None, qid: Any = None, **fields: Any) -> None:
        """Keep checked copies of the fields that are not None. An empty array removes one."""
        if group is not None and qid is not None:
            raise GradwoodError("Either one of `group` or `qid` should be None.")
        for field, values in fields.items():
            if values is not None:
                self.set_field(field, values)
        if group is not None:
            self.group_bounds, self.outer_queries = bounds_from_sizes(group), []
        if qid is not None:
            self.group_bounds, ids = bounds_from_queries(qid, self.n_rows), np.asarray(qid).ravel()
            self.outer_queries = ids[:1].tolist() + ids[-1:].tolist()
        if group is not None or qid is not None:
            self._changed()

    def set_field(self, field: str, values: Any) -> None:
        if (checked := float_field(field, values, self.n_rows)) is None:
            self.fields.pop(field, None)
        else:
            self.fields[field] = checked
        self._changed()

    def get_field(self, field: str) -> Array:
        """Return a copy of a float field, which is empty if it is not set."""
        check_field(field)
        values = self.fields.get(field, np.empty(0, np.float32))
        return values.flatten() if values.shape[-1] == 1 else values.copy()

    @property
    def labels(self) -> Labels:
        """What objectives and metrics take: a new record after every change."""
        if self._labels is None:
            get = self.fields.get
            bounds = get("label_lower_bound"), get("label_upper_bound")
            self._labels = Labels(get("label"), get("weight"), self.group_bounds, *bounds)
        return self._labels

    def row_fields(self) -> dict[str, Array]:
        """Return the fields that are set, and any sizes of groups, as `set_info` takes them."""
        if self.group_bounds is None:
            return dict(self.fields)
        return self.fields | {"group": np.diff(self.group_bounds).astype(np.uint32)}

    def take(self, rows: Array) -> Self:
        """Return some of the rows, without groups or the groups' weights."""
        part = type(self)(self.features._replace(x=take_rows(self.features.x, rows)))
        for field, values in self.fields.items():
            if field == "feature_weights":
                part.fields[field] = values
            elif len(values) == self.n_rows:
                part.set_field(field, values[rows])
            elif field != "weight" or self.group_bounds is None:
                raise GradwoodError(f"{field} has {len(values)} rows, not {self.n_rows}.")
        return part

    def synchronize(self) -> None:
        """Adopt the columns, categories and fields of all the workers' rows. All must call it."""
        workers = current()
        if workers.size == 1 or self._agreed == workers:
            return
        part = merge_parts.describe(self.features, self.row_fields())
        shared = part, self.fields.get("feature_weights"), self.outer_queries
        parts, weights, queries = zip(*workers.gather(shared), strict=True)
        merge_parts.refuse_split_queries(queries)
        table = merge_parts.merged(parts, "worker")
        features = merge_parts.conformed(self.features, table)
        if features.x is not self.features.x or features[1:] != self.features[1:]:
            self.features = features
        if not self.n_rows:
            self.fields = {
                field: read_only(np.empty((0, *shape)), np.float32)
                for field, shape in table.fields.items()
            }
            grouped = self.fields.pop("group", None) is not None
            self.group_bounds = read_only([0], np.int64) if grouped else None
        if given := [each for each in weights if each is not None]:
            if not all(np.array_equal(each, given[0]) for each in given):
                raise GradwoodError("Give every worker the same feature_weights.")
            self.set_field("feature_weights", given[0])
        self._changed()
        self._agreed = workers

    def cuts(self, max_bin: int, threads: int) -> Cuts:
        """Return the bin edges that training with `max_bin` uses. All workers must call it."""
        self.synchronize()
        return self.bins.cuts(self.features, self.labels, max_bin, threads)

    def checksums(self) -> dict[str, Checksum]:
        """Return a checksum of the features, and of each field, of this worker's rows."""
        x = self.features.x
        return {"features": x.checksum() if isinstance(x, BatchedRows) else checksum_of(x)} | {
            field: checksum_of(values.astype(np.float32, copy=False).reshape(len(values), -1))
            for field, values in self.row_fields().items()
            if values.size
        }

    def fingerprint(self) -> dict[str, Any]:
        """Return the size and checksums of all the workers' rows, however they are divided."""
        self.synchronize()
        parts = current().gather(self.checksums())
        for part in parts[1:]:
            part.pop("feature_weights", None)
        combined = {
            name: chained(part[name] for part in parts if name in part)
            for name in sorted(set().union(*parts))
        }
        size = combined["features"].n_rows, self.n_features
        return {"size": str(size)} | {name: checksum.value for name, checksum in combined.items()}
