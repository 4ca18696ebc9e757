"""Matching categories by value, so that a code means the same in every table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradwood.boost.data.batches import BatchedRows
from gradwood.boost.formats.xgboost.cut_names import are_cut, completed
from gradwood.boost.model.model import ColumnCategories
from gradwood.matrix.forms import Matrix, to_host
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.errors import GradwoodError


class Categories(NamedTuple):
    """The categories of a matrix or a model. As `feature_types`, it gives a matrix their codes."""

    feature_names: list[str] | None
    columns: ColumnCategories | None

    def empty(self) -> bool:
        """Return whether no feature has named categories."""
        return self.columns is None

    def to_arrow(self) -> list[tuple[str, Any]]:
        """Return each feature's name with an Arrow array of its categories, or with None."""
        import pyarrow as pa

        columns = self.columns or ()
        names = self.feature_names or [str(index) for index in range(len(columns))]
        arrays = [None if column is None else pa.array(column) for column in columns]
        return list(zip(names, arrays, strict=False))


def recode(
    x: Matrix | BatchedRows,
    given: ColumnCategories | None,
    known: ColumnCategories,
    names: Sequence[str] | None,
    first_row: int = 0,
) -> Matrix | BatchedRows:
    """Return a frame's matrix with `known`'s codes in place of `given`'s; `x` if they agree."""
    if given == known or isinstance(x, SparseRows):
        return x
    if isinstance(x, BatchedRows):
        return x.mapped(lambda block, first: to_host(recode(block, given, known, names, first)))
    recoded = x
    for index, (current, trained) in enumerate(
        zip(given or [None] * x.shape[1], known, strict=False)
    ):
        if current == trained:
            continue
        name = names[index] if names else index
        if current is None or trained is None:
            if np.isnan(x[:, index]).all():  # an empty column has no meaningful type
                continue
            raise GradwoodError(
                f"The data type doesn't match the one used in the training dataset: column {name!r}"
                f" was {'categorical' if current is None else 'numeric'} then. "
                "Give it the same type."
            )
        trained = tuple(completed(trained, current))
        if current == trained[: len(current)]:
            continue
        if trained and isinstance(current[0], str) != isinstance(trained[0], str):
            raise GradwoodError(
                f"The index type must match between the training and test set: column {name!r} "
                f"had categories such as {trained[0]!r}, and now such as {current[0]!r}."
            )
        code_of = {value: code for code, value in enumerate(trained)}
        table = np.array([*(code_of.get(value, -1) for value in current), np.nan], np.float32)
        positions = np.fmin(x[:, index], len(current)).astype(np.intp)  # NaN takes the last entry
        codes = table[positions]
        if (codes < 0).any():
            row = int((codes < 0).argmax())
            fix = "Make it a missing value, or list it among the column's categories when training."
            if are_cut(trained):
                fix = (
                    "XGBoost 3.1 to 3.3 save only the start of names that aren't all ASCII, so "
                    "give the column exactly the categories that it had in training, in order."
                )
            raise GradwoodError(
                f"Found a category not in the training set: {current[positions[row]]!r} in column "
                f"{name!r}, first in row {first_row + row}. {fix}"
            )
        if recoded is x:
            recoded = x.copy(order="F")
        recoded[:, index] = codes
    return recoded
