"""DataIter, and its batches as one matrix."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gradwood.boost import agreement
from gradwood.boost.batches import BatchedRows
from gradwood.boost.dataset import Dataset
from gradwood.boost.dmatrix import DMatrix, dataset_of
from gradwood.boost.features import Features
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath
from gradwood.runtime.workers import current
from gradwood.trees.cuda import on_host
from gradwood.trees.matrix import Matrix, not_repeated


class DataIter(ABC):
    """A source of batches for any kind of DMatrix. It must give the same ones at every pass.

    With `cache_prefix`, what the matrix keeps is in temporary files beside that path.
    The other arguments tune XGBoost's own cache, and have no effect.
    """

    cache_prefix: StrPath | None = None

    def __init__(
        self,
        cache_prefix: StrPath | None = None,
        release_data: bool = True,
        *,
        on_host: bool = True,
        min_cache_page_bytes: int | None = None,
    ) -> None:
        self.cache_prefix = cache_prefix
        self.on_host = on_host
        self.min_cache_page_bytes = min_cache_page_bytes

    @abstractmethod
    def reset(self) -> None:
        """Go back to the first batch."""

    @abstractmethod
    def next(self, input_data: Callable[..., None]) -> bool:
        """Call `input_data(data=..., label=..., ...)` and return True; at the end, False."""


def read_iterator(source: DataIter, **options: Any) -> tuple[Features, dict[str, Any]]:
    """Pass over the batches once. Return them as features, and arguments for `set_info`."""
    parts: list[agreement.Description] = []
    fingerprints, given = [], []
    last_query: list[Any] = []
    for batch in _batches(source, options):
        given.append({field: values for field, values in batch.row_fields().items() if values.size})
        part = agreement.describe(batch.features, given[-1])
        if parts and part.categories == parts[-1].categories:  # one copy of long lists is enough
            part = part._replace(categories=parts[-1].categories)
        parts.append(part)
        fingerprints.append(batch.checksums())
        if last_query and batch.outer_queries[:1] == last_query:
            warnings.warn(
                "A batch starts with the qid that the one before it ends with. They count as two "
                "queries: keep each query in one batch.",
                stacklevel=3,
            )
        last_query = batch.outer_queries[1:] or last_query
    if not parts and current().size == 1:
        raise GradwoodError("The iterator must give at least 1 batch, but `next` gave none.")
    if not parts:
        return Features(np.empty((0, 0), np.float32)), {}
    table = agreement.merged(parts, "batch")

    def read() -> Iterator[Matrix]:
        expected = iter(zip(parts, fingerprints, strict=True))
        for batch in _batches(source, options):
            part, fingerprint = next(expected, (None, None))
            if part is None or (part[2:5], fingerprint) != (batch.features[1:], batch.checksums()):
                raise not_repeated()
            yield on_host(agreement.conformed(batch.features, table).x)

    info: dict[str, Array] = {
        field: np.concatenate([each[field] for each in given if field in each])
        for field in table.fields
    }
    for each in given:
        if "feature_weights" in each:
            info.setdefault("feature_weights", each["feature_weights"])
    prefix = source.cache_prefix
    folder = None if prefix is None else Path(os.path.dirname(os.path.expanduser(prefix))).resolve()
    x = BatchedRows(table.shape, read, table.sparse, folder)
    return Features(x, table.names, table.types, table.categories), info


def _batches(source: DataIter, options: dict[str, Any]) -> Iterator[Dataset]:
    given: list[DMatrix] = []

    def input_data(*positional: Any, **arguments: Any) -> None:
        if positional:
            raise TypeError("Keyword arguments are required, as in input_data(data=X, label=y).")
        given.append(DMatrix(**arguments, **options))

    source.reset()
    while source.next(input_data):
        if len(given) != 1:
            raise GradwoodError("`next` must call `input_data` once before it returns True.")
        yield dataset_of(given.pop())
    source.reset()
