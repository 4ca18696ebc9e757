"""A table made ready for boosting."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradwood.boost import agreement, fields, matrix_files
from gradwood.boost.batches import BatchedRows
from gradwood.boost.binning import MatrixBins
from gradwood.boost.categories import Categories, recode
from gradwood.boost.features import (
    Features,
    check_no_infinity,
    read_batches,
    read_features,
)
from gradwood.metrics import Labels
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.errors import GradwoodError, suggest
from gradwood.runtime.files import StrPath
from gradwood.runtime.threads import thread_count
from gradwood.runtime.workers import current
from gradwood.trees.bins import Cuts
from gradwood.trees.checksums import Checksum, chained, checksum_of
from gradwood.trees.cuda import on_host
from gradwood.trees.matrix import Batches, SparseRows, as_sparse, blocks, whole


class DMatrix:
    """Features with their labels, weights, margins and groups, under XGBoost's names.

    `data` is a NumPy array, a SciPy sparse matrix, a pandas, Polars or Arrow table, or a file such
    as "rows.txt?format=libsvm". Float32 features are used in place, so don't change them while the
    matrix is in use. Everything else is copied. Bins are built on first use and kept.

    Among several workers, it holds this worker's rows, and may have none.
    """

    def __init__(
        self,
        data: Any,
        label: Any = None,
        *,
        weight: Any = None,
        base_margin: Any = None,
        missing: float | None = None,
        silent: bool = False,
        feature_names: Sequence[str] | None = None,
        feature_types: Sequence[str] | Categories | None = None,
        nthread: int | None = None,
        group: Any = None,
        qid: Any = None,
        label_lower_bound: Any = None,
        label_upper_bound: Any = None,
        feature_weights: Any = None,
        enable_categorical: bool = True,
        data_split_mode: int = 0,
    ) -> None:
        if data_split_mode != 0:
            raise GradwoodError("data_split_mode must be 0: data is never split by column.")
        stored: dict[str, Any] = {}
        if isinstance(data, str | os.PathLike):
            features, stored = matrix_files.read_matrix(data)
            features = features._replace(x=read_features(features.x, missing).x)
        elif isinstance(data, Batches):
            features = read_batches(data, missing, thread_count(nthread))
        else:
            features = read_features(data, missing, enable_categorical)
        if not isinstance(data, Batches):
            check_no_infinity(features, thread_count(nthread))
        if isinstance(feature_types, Categories):
            if (known := feature_types.columns) is not None and features.names is not None:
                x = recode(features.x, features.categories, known, features.names)
                features = features._replace(x=x, categories=known)
            feature_types = None
        self._start(features)
        self.set_info(
            **stored,
            feature_names=features.names if feature_names is None else feature_names,
            feature_types=features.types if feature_types is None else feature_types,
        )
        self.set_info(
            label=label,
            weight=weight,
            base_margin=base_margin,
            group=group,
            qid=qid,
            label_lower_bound=label_lower_bound,
            label_upper_bound=label_upper_bound,
            feature_weights=feature_weights,
        )

    def _start(self, features: Features) -> None:
        self.features = features
        #: The float fields that are set, read-only. A change replaces the array.
        self.fields: dict[str, Array] = {}
        #: Counts changes, so that a cache can tell in one comparison that it is current.
        self.revision = 0
        self.bins = MatrixBins()
        self._group_bounds: Array | None = None
        self.outer_queries: list[Any] = []  # the first and last qid, if they were given
        self._labels: Labels | None = None

    def _changed(self) -> None:
        self.revision += 1
        self._labels = None

    def agree(self) -> None:
        """Take on the columns, categories and fields of all the workers' rows. All must call it."""
        workers = current()
        if workers.size == 1 or self.bins.agreed == (workers, self.revision):
            return
        own = agreement.describe(self.features, self.row_fields())
        told = own, self.fields.get("feature_weights"), self.outer_queries
        parts, weights, queries = zip(*workers.gather(told), strict=True)
        agreement.require_whole_queries(queries)
        table = agreement.merged(parts, "worker")
        features = agreement.conformed(self.features, table)
        if features.x is not self.features.x or features[1:] != self.features[1:]:
            self.features = features
        if not self.num_row():
            self.fields = {
                field: read_only(np.empty((0, *shape)), np.float32)
                for field, shape in table.fields.items()
            }
            grouped = self.fields.pop("group", None) is not None
            self._group_bounds = read_only([0], np.int64) if grouped else None
        if given := [each for each in weights if each is not None]:
            if not all(np.array_equal(each, given[0]) for each in given):
                raise GradwoodError("Give every worker the same feature_weights.")
            self.set_float_info("feature_weights", given[0])
        self._changed()
        self.bins.agreed = workers, self.revision

    def row_fields(self) -> dict[str, Array]:
        """Return the fields that are set, and any sizes of groups, as `set_info` takes them."""
        return self.fields | ({} if self._group_bounds is None else {"group": self.get_group()})

    def checksums(self) -> dict[str, Checksum]:
        """Return a checksum of the features, and of each field, of this worker's rows."""
        x = self.features.x
        return {
            "features": x.checksum() if isinstance(x, BatchedRows) else checksum_of(on_host(x))
        } | {
            field: checksum_of(values.astype(np.float32, copy=False).reshape(len(values), -1))
            for field, values in self.row_fields().items()
            if values.size
        }

    def fingerprint(self) -> dict[str, Any]:
        """Return the size and checksums of all the workers' rows, however they are divided."""
        self.agree()
        parts = current().gather(self.checksums())
        for part in parts[1:]:
            part.pop("feature_weights", None)
        found = {
            name: chained(part[name] for part in parts if name in part)
            for name in sorted(set().union(*parts))
        }
        size = found["features"].n_rows, self.num_col()
        return {"size": str(size)} | {name: checksum.value for name, checksum in found.items()}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.num_row()} rows and {self.num_col()} features>"

    def num_row(self) -> int:
        return self.features.x.shape[0]

    def num_col(self) -> int:
        return self.features.x.shape[1]

    def num_nonmissing(self) -> int:
        stored = (x.values if isinstance(x, SparseRows) else x for _, x in blocks(self.features.x))
        return sum(int(values.size - np.count_nonzero(np.isnan(values))) for values in stored)

    @property
    def feature_names(self) -> list[str] | None:
        return self.features.names and list(self.features.names)

    @feature_names.setter
    def feature_names(self, names: Sequence[str] | None) -> None:
        self.features = self.features._replace(names=fields.checked_names(names, self.num_col()))
        self._changed()

    @property
    def feature_types(self) -> list[str] | None:
        return self.features.types and list(self.features.types)

    @feature_types.setter
    def feature_types(self, types: Sequence[str] | None) -> None:
        self.features = self.features._replace(types=fields.checked_types(types, self.num_col()))
        self._changed()

    def get_categories(self, export_to_arrow: bool = False) -> Categories:
        """Return the categories that came with a frame; `.to_arrow()` always works on them."""
        return Categories(self.feature_names, self.features.categories)

    def set_info(
        self,
        *,
        group: Any = None,
        qid: Any = None,
        feature_names: Sequence[str] | None = None,
        feature_types: Sequence[str] | None = None,
        **float_fields: Any,
    ) -> None:
        """Set any of the constructor's labels, weights, groups and names. None changes nothing."""
        if group is not None and qid is not None:
            raise GradwoodError("Either one of `group` or `qid` should be None.")
        for field, values in float_fields.items():
            if values is not None:
                self.set_float_info(field, values)
        if group is not None:
            self.set_group(group)
        if qid is not None:
            self.set_uint_info("qid", qid)
        if feature_names is not None:
            self.feature_names = feature_names
        if feature_types is not None:
            self.feature_types = feature_types

    def set_float_info(self, field: str, data: Any) -> None:
        """Set a float field by name. An empty array removes it."""
        _check_field(field, fields.FLOAT_FIELDS)
        values = fields.float_field(field, data, self.num_row())
        if values is None:
            self.fields.pop(field, None)
        else:
            self.fields[field] = values
        self._changed()

    set_float_info_npy2d = set_float_info

    def get_float_info(self, field: str) -> Array:
        """Return a copy of a float field, which is empty if it is not set."""
        _check_field(field, fields.FLOAT_FIELDS)
        values = self.fields.get(field, np.empty(0, np.float32))
        return values.flatten() if values.shape[-1] == 1 else values.copy()

    def set_uint_info(self, field: str, data: Any) -> None:
        """Set the queries, from their sizes ("group"), bounds ("group_ptr") or ids ("qid")."""
        _check_field(field, ("group", "group_ptr", "qid"))
        if field == "qid":
            self._group_bounds = fields.bounds_from_queries(data, self.num_row())
            ids = np.asarray(data).reshape(-1)
            self.outer_queries = ids[:1].tolist() + ids[-1:].tolist()
        else:
            self.outer_queries = []
            sizes = data if field == "group" else np.diff(np.asarray(data, np.int64))
            self._group_bounds = fields.bounds_from_sizes(sizes)
        self._changed()

    def get_uint_info(self, field: str) -> Array:
        """Return the bounds of the queries ("group_ptr")."""
        _check_field(field, ("group_ptr",))
        return np.array(() if self._group_bounds is None else self._group_bounds, np.uint32)

    def set_label(self, label: Any) -> None:
        self.set_float_info("label", label)

    def set_weight(self, weight: Any) -> None:
        """Set a weight for each row, or for each query if there are groups."""
        self.set_float_info("weight", weight)

    def set_base_margin(self, margin: Any) -> None:
        """Set each row's margin before any round, in place of the base score."""
        self.set_float_info("base_margin", margin)

    def set_group(self, group: Any) -> None:
        """Set the number of rows in each query."""
        self.set_uint_info("group", group)

    def get_label(self) -> Array:
        return self.get_float_info("label")

    def get_weight(self) -> Array:
        return self.get_float_info("weight")

    def get_base_margin(self) -> Array:
        return self.get_float_info("base_margin")

    def get_group(self) -> Array:
        return np.diff(self.get_uint_info("group_ptr"))

    @property
    def labels(self) -> Labels:
        """What objectives and metrics take: a new record after every change."""
        if self._labels is None:
            get = self.fields.get
            bounds = get("label_lower_bound"), get("label_upper_bound")
            self._labels = Labels(get("label"), get("weight"), self._group_bounds, *bounds)
        return self._labels

    def get_data(self) -> Any:
        """Return the features as a SciPy CSR matrix, with missing values left out."""
        from scipy.sparse import csr_matrix

        x = as_sparse(on_host(whole(self.features.x)))
        present = ~np.isnan(x.values)
        starts = np.concatenate([[0], np.cumsum(present)])[x.starts]
        return csr_matrix((x.values[present], x.columns[present], starts), x.shape)

    def cuts(self, max_bin: int, threads: int | None = None) -> Cuts:
        """Return the bin edges that training with `max_bin` uses. All workers must call it."""
        self.agree()
        return self.bins.cuts(self.features, self.labels, max_bin, thread_count(threads))

    def get_quantile_cut(self) -> tuple[Array, Array]:
        """Return (bounds, edges): feature f has the bin edges edges[bounds[f] : bounds[f + 1]]."""
        cuts = self.cuts(self.bins.max_bin)
        # As in XGBoost: numbers start from -inf, and categories show only their codes.
        removed = np.concatenate([[0], np.cumsum(cuts.categorical)])
        edges = cuts.edges.copy()
        edges[cuts.starts[:-1][~cuts.categorical]] = -np.inf
        edges = np.delete(edges, cuts.starts[1:][cuts.categorical] - 1)
        return (cuts.starts - removed).astype(np.uint64), edges

    def slice(self, rindex: Any, allow_groups: bool = False) -> "DMatrix":
        """Return a matrix of the listed rows. It has no groups, even with `allow_groups`."""
        if self._group_bounds is not None and not allow_groups:
            raise GradwoodError(
                "slice does not support group structure. Pass allow_groups=True, then set the "
                "groups of the result."
            )
        rows = np.asarray(rindex).reshape(-1)
        if rows.size and (
            rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= self.num_row()
        ):
            raise GradwoodError(f"slice takes row numbers from 0 to {self.num_row() - 1}.")
        rows = rows.astype(np.intp)
        part = object.__new__(type(self))
        x = whole(self.features.x)
        x = x.take(rows) if isinstance(x, SparseRows) else x[rows]
        part._start(self.features._replace(x=x))
        for field, values in self.fields.items():
            if field == "feature_weights":
                part.fields[field] = values
            elif len(values) == self.num_row():
                part.set_float_info(field, values[rows])
            elif field != "weight" or self._group_bounds is None:  # queries take theirs with them
                raise GradwoodError(f"{field} has {len(values)} rows, not {self.num_row()}.")
        return part

    def save_binary(self, fname: StrPath, silent: bool = True) -> None:
        """Save the matrix to a file that the constructor reads. XGBoost doesn't read it."""
        matrix_files.write_matrix(fname, self.features, self.row_fields())


def _check_field(field: str, known: Sequence[str]) -> None:
    if field not in known:
        raise GradwoodError(
            f"Unknown field {field!r}; the fields are {', '.join(known)}.{suggest(field, known)}"
        )
