"""DataIter, and its batches as one matrix."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from gradwood.boost.data import merge_parts
from gradwood.boost.data.batches import BatchedRows
from gradwood.boost.data.convert import Features
from gradwood.boost.data.dataset import Dataset
from gradwood.boost.data.dmatrix import BorrowedMatrix, DMatrix, dataset_of
from gradwood.matrix.batches import not_repeated
from gradwood.matrix.forms import Matrix, to_host
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath
from gradwood.runtime.workers import current


class DataIter(ABC):
    """A source of batches for any kind of DMatrix. It must give the same ones at every pass.

    With `cache_prefix`, what the matrix keeps is in temporary files beside that path.
    The other arguments tune XGBoost's cache, and have no effect.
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
    parts: list[merge_parts.PartInfo] = []
    fingerprints, given = [], []
    outer_queries = []
    for batch in _batches(source, options):
        given.append({field: values for field, values in batch.row_fields().items() if values.size})
        part = merge_parts.describe(batch.features, given[-1])
        if parts and part.categories == parts[-1].categories:  # one copy of long lists is enough
            part = part._replace(categories=parts[-1].categories)
        parts.append(part)
        fingerprints.append(batch.checksums())
        if "group" in given[-1]:
            outer_queries.append(batch.outer_queries)
    if not parts and current().size == 1:
        raise GradwoodError("The iterator must give at least 1 batch, but `next` gave none.")
    if not parts:
        return Features(np.empty((0, 0), np.float32)), {}
    table = merge_parts.merged(parts, "batch")

    def read() -> Iterator[Matrix]:
        expected = iter(zip(parts, fingerprints, strict=True))
        for batch in _batches(source, options):
            part, fingerprint = next(expected, (None, None))
            if part is None or (part[2:5], fingerprint) != (batch.features[1:], batch.checksums()):
                raise not_repeated()
            yield to_host(merge_parts.conformed(batch.features, table).x)

    info: dict[str, Array] = {
        field: np.concatenate([each[field] for each in given if field in each])
        for field in table.fields
    }
    if outer_queries and all(outer_queries):
        _join_queries(
            info, outer_queries, [len(each["group"]) for each in given if "group" in each]
        )
    for each in given:
        if "feature_weights" in each:
            info.setdefault("feature_weights", each["feature_weights"])
    prefix = source.cache_prefix
    folder = None if prefix is None else Path(os.path.dirname(os.path.expanduser(prefix))).resolve()
    x = BatchedRows(table.shape, read, table.sparse, folder)
    return Features(x, table.names, table.types, table.categories), info


def _join_queries(info: dict[str, Array], outer_ids: list[list[Any]], counts: list[int]) -> None:
    """Make one query of a qid that runs on into the next batch, as it is in one table."""
    boundaries = [(before[-1], after[0]) for before, after in pairwise(outer_ids)]
    if any(last > first for last, first in boundaries):  # each batch numbers its own queries
        return
    begins = np.ones(sum(counts), bool)
    begins[np.cumsum(counts)[:-1]] = [last != first for last, first in boundaries]
    info["group"] = np.add.reduceat(info["group"], np.flatnonzero(begins))
    if len(weights := info.get("weight", np.empty(0))) == len(begins):
        if (weights[begins][begins.cumsum() - 1] != weights).any():
            raise GradwoodError(
                "A qid runs on from one batch into the next, with another weight there. Give a "
                "query the same weight in each batch, or different queries different ids."
            )
        info["weight"] = weights[begins]


def _batches(source: DataIter, options: dict[str, Any]) -> Iterator[Dataset]:
    given: list[DMatrix] = []

    def input_data(*positional: Any, **arguments: Any) -> None:
        if positional:
            raise TypeError("Keyword arguments are required, as in input_data(data=X, label=y).")
        given.append(BorrowedMatrix(**arguments, **options))

    source.reset()
    while source.next(input_data):
        if len(given) != 1:
            raise GradwoodError("`next` must call `input_data` once before it returns True.")
        yield dataset_of(given.pop())
    source.reset()
