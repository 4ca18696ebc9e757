"""XGBoost's three kinds of matrix, over the engine's one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from gradwood.boost.data import dmatrix, ownership
from gradwood.boost.data.batches import BatchedRows
from gradwood.boost.data.bin_cache import check_reference
from gradwood.boost.data.categories import Categories
from gradwood.boost.data.dataset import Dataset
from gradwood.boost.data.field_checks import check_field
from gradwood.boost.params.table import parse_parameters
from gradwood.matrix.forms import to_host
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath
from gradwood.runtime.threads import thread_count
from gradwood.runtime.workers import current
from gradwood.xgb._core.batches import DataIter, read_iterator
from gradwood.xgb._core.positional import arguments_of, tolerate_positional
from gradwood.xgb.config import get_config


class _Unexported(Categories):
    def to_arrow(self) -> NoReturn:
        raise GradwoodError("Call `get_categories` with `export_to_arrow=True` to use `to_arrow`.")


def exported(categories: Categories, to_arrow: bool) -> Categories:
    """Return categories that, as XGBoost's, give Arrow arrays only if those were asked for."""
    return categories if to_arrow else _Unexported(*categories)


class DMatrix(dmatrix.DMatrix):
    """Features with their labels, weights, margins and groups.

    `data` is a NumPy array, a SciPy sparse matrix, a pandas, Polars or Arrow table, a `DataIter`,
    or a file such as "rows.txt?format=libsvm". The matrix keeps a copy.
    """

    missing: float = np.nan
    nthread = -1
    silent = False
    _joins_batches = True

    @tolerate_positional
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
        info = arguments_of(locals(), "data", "silent", "data_split_mode")
        if data_split_mode != 0:
            raise GradwoodError(
                "Column-wise data split has been removed. Leave out data_split_mode."
            )
        self.missing = np.nan if missing is None else missing
        self.nthread, self.silent = -1 if nthread is None else nthread, silent
        options = {name: info.pop(name) for name in ("missing", "nthread", "enable_categorical")}
        options["nthread"] = nthread or get_config()["nthread"]
        if not isinstance(data, DataIter):
            super().__init__(data, **info, **options)
            return
        if given := [name for name, value in info.items() if value is not None]:
            raise GradwoodError(
                f"With a DataIter, `{given[0]}` should be specified as batch argument: pass it to "
                "`input_data`."
            )
        features, info = read_iterator(data, **options)
        if self._joins_batches:
            features = features._replace(x=to_host(features.x))
        self._dataset = Dataset(features)
        self.set_info(**info)

    def get_categories(self, export_to_arrow: bool = False) -> Categories:
        """Return the categories that came with a frame."""
        return exported(super().get_categories(), export_to_arrow)

    def set_float_info(self, field: str, data: Any) -> None:
        """Set a float field by name. An empty array removes it."""
        self._dataset.set_field(field, data)

    set_float_info_npy2d = set_float_info

    def get_float_info(self, field: str) -> Array:
        return self._dataset.get_field(field)

    def set_uint_info(self, field: str, data: Any) -> None:
        """Set the queries, from their sizes ("group"), bounds ("group_ptr") or ids ("qid")."""
        check_field(field, ("group", "group_ptr", "qid"))
        if field == "group_ptr":
            field, data = "group", np.diff(np.asarray(data, np.int64))
        self._dataset.set_info(**{field: data})

    def get_uint_info(self, field: str) -> Array:
        """Return the bounds of the queries ("group_ptr")."""
        check_field(field, ("group_ptr",))
        bounds = self._dataset.group_bounds
        return np.array(() if bounds is None else bounds, np.uint32)

    def get_quantile_cut(self) -> tuple[Array, Array]:
        """Return (bounds, edges): feature f has the bin edges edges[bounds[f] : bounds[f + 1]]."""
        cuts = self._dataset.cuts(self._dataset.bins.max_bin, thread_count(None))
        # Numbers start from -inf, and categories show only their codes.
        removed = np.concatenate([[0], np.cumsum(cuts.categorical)])
        edges = cuts.edges.copy()
        edges[cuts.starts[:-1][~cuts.categorical]] = -np.inf
        edges = np.delete(edges, cuts.starts[1:][cuts.categorical] - 1)
        return (cuts.starts - removed).astype(np.uint64), edges

    def save_binary(self, fname: StrPath, silent: bool = True) -> None:
        super().save_binary(fname)


class QuantileDMatrix(DMatrix):
    """A matrix for `hist` training that spends no memory on a copy.

    A float32 array is used in place, and is read-only for as long as the matrix lives. `max_bin`
    must equal training's. A matrix to evaluate on takes the training matrix as `ref`. From a
    `DataIter` it keeps only bins, and reads the iterator again for what they can't answer exactly.
    """

    ref: DMatrix | None = None
    _joins_batches = False
    _keep: Callable[[Array, Array], Array] | None = staticmethod(ownership.write_protected)

    @tolerate_positional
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
        max_bin: int | None = None,
        ref: DMatrix | None = None,
        group: Any = None,
        qid: Any = None,
        label_lower_bound: Any = None,
        label_upper_bound: Any = None,
        feature_weights: Any = None,
        enable_categorical: bool = True,
        max_quantile_batches: int | None = None,
        data_split_mode: int = 0,
    ) -> None:
        super().__init__(**arguments_of(locals(), "max_bin", "ref", "max_quantile_batches"))
        self.ref = ref
        dataset = self._dataset
        reference = dataset if ref is None else dmatrix.dataset_of(ref)
        given = parse_parameters({"max_bin": max_bin})
        self.max_bin: int = given.get("max_bin", reference.bins.max_bin)
        dataset.bins.max_bin = self.max_bin
        if ref is not None:
            self._refer_to(ref)
        # Workers can only agree on cuts once they train together.
        if isinstance(x := dataset.features.x, BatchedRows) and current().size == 1:
            threads = thread_count(nthread or get_config()["nthread"])
            if ref is None:
                dataset.bins.binned(dataset.features, dataset.labels, self.max_bin, threads)
            elif dataset.features.categories == reference.features.categories:
                x.bin_with(reference.cuts(self.max_bin, threads), threads)

    def _refer_to(self, ref: DMatrix) -> None:
        # Among workers, some may have no rows or narrower ones, and training checks the columns.
        if current().size == 1:
            check_reference(ref.num_col(), self.num_col())
        if isinstance(ref, QuantileDMatrix):
            check_parameters(ref, {"max_bin": self.max_bin})
        if "c" not in (*(self.feature_types or ()), *(ref.feature_types or ())):
            self._dataset.bins.reference = ref._dataset.cuts

    def slice(self, rindex: Any, allow_groups: bool = False) -> NoReturn:
        raise GradwoodError("Slicing a QuantileDMatrix is not supported. Use a DMatrix.")


class BorrowedQuantileMatrix(QuantileDMatrix):
    """For an estimator's `fit`, during which the caller can't change the features."""

    _keep = None


class ExtMemQuantileDMatrix(QuantileDMatrix):
    """A matrix from a `DataIter`, whose bins stay on disk beside its `cache_prefix`."""

    @tolerate_positional
    def __init__(
        self,
        data: DataIter,
        *,
        missing: float | None = None,
        nthread: int | None = None,
        max_bin: int | None = None,
        ref: DMatrix | None = None,
        enable_categorical: bool = True,
        max_quantile_batches: int | None = None,
        cache_host_ratio: float | None = None,
    ) -> None:
        if not isinstance(data, DataIter):
            raise TypeError(f"ExtMemQuantileDMatrix takes a DataIter, not {type(data).__name__}.")
        super().__init__(**arguments_of(locals(), "cache_host_ratio"))


def check_parameters(data: QuantileDMatrix, parameters: Mapping[str, Any]) -> None:
    """Refuse training parameters that contradict how the matrix was made."""
    if parameters["max_bin"] != data.max_bin:
        raise GradwoodError(
            f"Inconsistent `max_bin`: {parameters['max_bin']}, but {data.max_bin} in the "
            "QuantileDMatrix. Keep it consistent across the matrices and the parameters."
        )
    if (method := parameters.get("tree_method")) in ("exact", "approx"):
        raise GradwoodError(
            f"Only the `hist` tree method takes a QuantileDMatrix. Give `{method}` a DMatrix."
        )
