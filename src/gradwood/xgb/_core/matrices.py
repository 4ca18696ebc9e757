"""XGBoost's three kinds of matrix, over the engine's one."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from gradwood.boost.data import dmatrix, ownership
from gradwood.boost.data.batches import BatchedRows
from gradwood.boost.data.bin_cache import check_reference
from gradwood.boost.data.categories import Categories
from gradwood.boost.data.dataset import Dataset
from gradwood.boost.params.table import parse_parameters
from gradwood.matrix.forms import to_host
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.threads import thread_count
from gradwood.runtime.workers import current
from gradwood.xgb._core.batches import DataIter, read_iterator
from gradwood.xgb._core.positional import tolerate_positional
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
    or a file such as "rows.txt?format=libsvm". The matrix keeps its own copy.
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
        self.missing = np.nan if missing is None else missing
        self.nthread = -1 if nthread is None else nthread
        self.silent = silent
        options: dict[str, Any] = {
            "missing": missing,
            "nthread": nthread or get_config()["nthread"],
            "enable_categorical": enable_categorical,
            "data_split_mode": data_split_mode,
        }
        info = {
            "label": label,
            "weight": weight,
            "base_margin": base_margin,
            "feature_names": feature_names,
            "feature_types": feature_types,
            "group": group,
            "qid": qid,
            "label_lower_bound": label_lower_bound,
            "label_upper_bound": label_upper_bound,
            "feature_weights": feature_weights,
        }
        if not isinstance(data, DataIter):
            super().__init__(data, **info, **options)
            return
        if given := [name for name, value in info.items() if value is not None]:
            raise GradwoodError(
                f"With a DataIter, `{given[0]}` comes with each batch: pass it to `input_data`."
            )
        features, info = read_iterator(data, **options)
        if self._joins_batches:
            features = features._replace(x=to_host(features.x))
        self._dataset = Dataset(features)
        self.set_info(**info)

    def get_categories(self, export_to_arrow: bool = False) -> Categories:
        """Return the categories that came with a frame."""
        return exported(super().get_categories(), export_to_arrow)


class QuantileDMatrix(DMatrix):
    """A matrix for `hist` training that spends no memory on a copy.

    A float32 array is used in place, and is read-only for as long as the matrix lives. `max_bin`
    must equal training's. A matrix to evaluate on takes the training matrix as `ref`. From a
    `DataIter` it keeps only bins, and reads the iterator again for what they can't answer exactly.
    """

    ref: DMatrix | None = None
    _joins_batches = False
    _hold = staticmethod(ownership.write_protected)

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
        super().__init__(
            data,
            label,
            weight=weight,
            base_margin=base_margin,
            missing=missing,
            silent=silent,
            feature_names=feature_names,
            feature_types=feature_types,
            nthread=nthread,
            group=group,
            qid=qid,
            label_lower_bound=label_lower_bound,
            label_upper_bound=label_upper_bound,
            feature_weights=feature_weights,
            enable_categorical=enable_categorical,
            data_split_mode=data_split_mode,
        )
        self.ref = ref
        own = self._dataset
        theirs = own if ref is None else dmatrix.dataset_of(ref)
        given = parse_parameters({"max_bin": max_bin})
        self.max_bin: int = given.get("max_bin", theirs.bins.max_bin)
        own.bins.max_bin = self.max_bin
        if ref is not None:
            self._refer_to(ref)
        # Workers can only agree on cuts once they train together.
        if isinstance(x := own.features.x, BatchedRows) and current().size == 1:
            threads = thread_count(nthread or get_config()["nthread"])
            if ref is None:
                own.bins.binned(own.features, own.labels, self.max_bin, threads)
            elif own.features.categories == theirs.features.categories:
                x.borrow(theirs.cuts(self.max_bin, threads), threads)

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

    _hold = staticmethod(ownership.borrowed)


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
        super().__init__(
            data,
            missing=missing,
            nthread=nthread,
            max_bin=max_bin,
            ref=ref,
            enable_categorical=enable_categorical,
        )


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
