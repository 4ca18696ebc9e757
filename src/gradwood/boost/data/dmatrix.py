"""DMatrix, the public wrapper of a Dataset."""

import copy
import os
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from gradwood.boost.data import field_checks, files, ownership
from gradwood.boost.data.categories import Categories, recode
from gradwood.boost.data.convert import check_no_infinity, read_batches, read_features
from gradwood.boost.data.dataset import Dataset
from gradwood.matrix.batches import Batches
from gradwood.matrix.forms import blocks, stored_values, to_sparse
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath
from gradwood.runtime.threads import thread_count


class DMatrix:
    """Features with their labels, weights, margins and groups.

    `data` is a NumPy array, a SciPy sparse matrix, a pandas, Polars or Arrow table, or a file such
    as "rows.txt?format=libsvm". The matrix keeps a copy, and its bins once they are built.

    Among several workers, it holds this worker's rows, and may have none.
    """

    _keep: Callable[[Array, Array], Array] | None = staticmethod(ownership.copied)

    def __init__(
        self,
        data: Any,
        label: Any = None,
        *,
        weight: Any = None,
        base_margin: Any = None,
        missing: float | None = None,
        feature_names: Sequence[str] | None = None,
        feature_types: Sequence[str] | Categories | None = None,
        nthread: int | None = None,
        group: Any = None,
        qid: Any = None,
        label_lower_bound: Any = None,
        label_upper_bound: Any = None,
        feature_weights: Any = None,
        enable_categorical: bool = True,
    ) -> None:
        stored: dict[str, Any] = {}
        if isinstance(data, Batches):
            features = read_batches(data, missing, thread_count(nthread))
        else:
            if isinstance(data, str | os.PathLike):
                features, stored = files.read_matrix(data)
                features = features._replace(x=read_features(features.x, missing).x)
            else:
                features = read_features(data, missing, enable_categorical)
            check_no_infinity(features, thread_count(nthread))
        if isinstance(feature_types, Categories):
            if (known := feature_types.columns) is not None and features.names is not None:
                x = recode(features.x, features.categories, known, features.names)
                features = features._replace(x=x, categories=known)
            feature_types = None
        if not isinstance(data, Batches):
            features = features._replace(x=ownership.detached(features.x, data, self._keep))
        self._dataset = Dataset(features)
        names = features.names if feature_names is None else feature_names
        types = features.types if feature_types is None else feature_types
        self.set_info(**stored, feature_names=names, feature_types=types)
        bounds = {"label_lower_bound": label_lower_bound, "label_upper_bound": label_upper_bound}
        rows = {"label": label, "weight": weight, "base_margin": base_margin, **bounds}
        self._dataset.set_info(group, qid, **rows, feature_weights=feature_weights)

    def _around(self, dataset: Dataset) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _dataset=dataset)
        return other

    def __copy__(self) -> Self:
        return self._around(copy.copy(self._dataset))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.num_row()} rows and {self.num_col()} features>"

    def num_row(self) -> int:
        return self._dataset.n_rows

    def num_col(self) -> int:
        return self._dataset.n_features

    def num_nonmissing(self) -> int:
        stored = (stored_values(block) for _, block in blocks(self._dataset.features.x))
        return sum(int(values.size - np.count_nonzero(np.isnan(values))) for values in stored)

    @property
    def feature_names(self) -> list[str] | None:
        names = self._dataset.features.names
        return names and list(names)

    @feature_names.setter
    def feature_names(self, names: Sequence[str] | None) -> None:
        self._dataset.set_features(names=field_checks.checked_names(names, self.num_col()))

    @property
    def feature_types(self) -> list[str] | None:
        types = self._dataset.features.types
        return types and list(types)

    @feature_types.setter
    def feature_types(self, types: Sequence[str] | None) -> None:
        self._dataset.set_features(types=field_checks.checked_types(types, self.num_col()))

    def get_categories(self) -> Categories:
        """Return the categories that came with a frame."""
        return Categories(self.feature_names, self._dataset.features.categories)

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
        self._dataset.set_info(group, qid, **float_fields)
        if feature_names is not None:
            self.feature_names = feature_names
        if feature_types is not None:
            self.feature_types = feature_types

    def set_label(self, label: Any) -> None:
        self._dataset.set_field("label", label)

    def set_weight(self, weight: Any) -> None:
        """Set a weight for each row, or for each query if there are groups."""
        self._dataset.set_field("weight", weight)

    def set_base_margin(self, margin: Any) -> None:
        """Set each row's margin before any round, in place of the base score."""
        self._dataset.set_field("base_margin", margin)

    def set_group(self, group: Any) -> None:
        """Set the number of rows in each query."""
        self.set_info(group=group)

    def get_label(self) -> Array:
        return self._dataset.get_field("label")

    def get_weight(self) -> Array:
        return self._dataset.get_field("weight")

    def get_base_margin(self) -> Array:
        return self._dataset.get_field("base_margin")

    def get_group(self) -> Array:
        return self._dataset.row_fields().get("group", np.empty(0, np.uint32))

    def get_data(self) -> Any:
        """Return the features as a SciPy CSR matrix, with missing values left out."""
        from scipy.sparse import csr_matrix

        x = to_sparse(self._dataset.features.x)
        present = ~np.isnan(x.values)
        starts = np.concatenate([[0], np.cumsum(present)])[x.starts]
        return csr_matrix((x.values[present], x.columns[present], starts), x.shape)

    def slice(self, rindex: Any, allow_groups: bool = False) -> "DMatrix":
        """Return a matrix of the listed rows. It has no groups, even with `allow_groups`."""
        if self._dataset.group_bounds is not None and not allow_groups:
            raise GradwoodError(
                "slice does not support group structure. Pass allow_groups=True, then set the "
                "groups of the result."
            )
        rows = np.asarray(rindex).reshape(-1)
        if rows.size and (
            rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= self.num_row()
        ):
            raise GradwoodError(f"slice takes row numbers from 0 to {self.num_row() - 1}.")
        return self._around(self._dataset.take(rows.astype(np.intp)))

    def save_binary(self, fname: StrPath) -> None:
        """Save the matrix to a file that the constructor reads. XGBoost doesn't read it."""
        files.write_matrix(fname, self._dataset.features, self._dataset.row_fields())


class BorrowedMatrix(DMatrix):
    """For the packages above: it uses float32 features in place, so they must not change."""

    _keep = None


def dataset_of(data: DMatrix) -> Dataset:
    """Return what the engine takes in place of a matrix. It lives as long as the matrix does."""
    if not isinstance(data, DMatrix):
        raise TypeError(
            f"Expecting a DMatrix, got {type(data).__name__}. Wrap it in gradwood.DMatrix; "
            "inplace_predict takes arrays and frames as they are."
        )
    return data._dataset
