"""Scores batches of raw rows that all have the same columns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from gradwood.auto.data.encoder import Encoding
from gradwood.auto.model.gw_file import Contents
from gradwood.auto.model.lightgbm_file import check_source
from gradwood.auto.model.xgboost_file import complete_category_names
from gradwood.matrix.forms import Matrix
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.tables import Drift, Schema, Source, Table
from gradwood.tables.values.wording import listed

T = TypeVar("T")
Compute = Callable[[Contents, Matrix], T]


@dataclass(frozen=True)
class Scorer:
    """A model bound to a source's columns. It is immutable and silent, so threads can share it."""

    contents: Contents
    encoding: Encoding  # with the source's names, if the model has none

    @classmethod
    def bind(cls, contents: Contents, source: Source, by_position: bool = False) -> "Scorer":
        """A model that has no names takes columns in order: if they have none, or if asked."""
        encoding = contents.encoding
        if contents.blend.trees is not None:
            check_source(contents.blend.trees.model, source)
        if not contents.is_nameless or (source.has("f0") and not by_position):
            return cls(contents, encoding)
        names = [name for name in source.names if name not in source.part(0).index]
        if len(names) != len(encoding.schema.features):
            return cls(contents, encoding)
        if not by_position and any(n not in (str(i), f"column{i}") for i, n in enumerate(names)):
            raise GradwoodError(
                f"The model has no column names, so {listed(names, 3)} of {source.name} can't be "
                "matched. If they are its features in order, load it with ",
                Option("by_position", True),
                ". Or name them f0, f1 and so on.",
            )
        pairs = zip(encoding.schema.columns, names, strict=True)
        schema = Schema(tuple(replace(column, name=name) for column, name in pairs), tuple(names))
        return cls(contents, replace(encoding, schema=schema))

    def with_categories_of(self, batch: Table) -> "Scorer":
        """Return a scorer that knows the full names of the categories that XGBoost cut short."""
        if self.contents.training is not None or batch.source.sparse:
            return self
        schema = complete_category_names(self.encoding.schema, batch)
        return replace(self, encoding=replace(self.encoding, schema=schema))

    def score(self, batch: Table, compute: Compute[T]) -> tuple[T, Drift]:
        """Return `compute` of the encoded rows, and how they differ from the training rows."""
        drift, threads = Drift(), self.contents.blend.first.threads
        return compute(self.contents, self.encoding.matrix(batch, threads, drift)), drift
