"""A table's columns: inferred once, saved with the model, and applied to every later file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import msgspec

from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables.schema.column import VERSION, Column, Feature
from gradwood.tables.schema.drift import Drift
from gradwood.tables.schema.encode import encode_dense, sparse_encoder
from gradwood.tables.schema.kinds.categorical import CategoricalColumn
from gradwood.tables.schema.kinds.numeric import NumericColumn
from gradwood.tables.schema.kinds.registry import KINDS
from gradwood.tables.store.table import ShardedTable, Table
from gradwood.tables.values.arrow import category_keys, texts


class _Versioned(msgspec.Struct):
    version: int


class _SchemaRecord(_Versioned):
    columns: list[dict[str, Any]]
    layout: tuple[str, ...]


@dataclass(frozen=True)
class Schema:
    columns: tuple[Column, ...]
    #: Every column of the training table, the target too, for matching a file with no header.
    layout: tuple[str, ...]

    @classmethod
    def for_features(
        cls, names: Sequence[str], categories: Mapping[str, Sequence[object]] | None = None
    ) -> "Schema":
        """Return the schema that passes these columns to a model that was trained elsewhere."""
        columns: list[Column] = []
        for name in names:
            if categories and name in categories:
                keys = category_keys(texts([str(value).strip() for value in categories[name]]))
                columns.append(CategoricalColumn(name, categories=tuple(keys.to_pylist())))
            else:
                columns.append(NumericColumn(name))
        return cls(tuple(columns), tuple(names))

    @property
    def kinds(self) -> dict[str, str]:
        return {column.name: column.kind for column in self.columns}

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        """The matrix's columns, in order, under names that are all different."""
        taken = {column.name for column in self.columns}
        features = []
        for column in self.columns:
            for feature in column.features:
                while feature.name != column.name and feature.name in taken:
                    feature = replace(feature, name=f"{feature.name}_")
                taken.add(feature.name)
                features.append(feature)
        return tuple(features)

    def encode(
        self, table: ShardedTable, drift: Drift | None = None, threads: int | None = None
    ) -> Array | SparseRows:
        """Return the (rows, features) float32 matrix, stored by columns; sparse for LibSVM.

        Every cell is finite, or NaN for a missing value or an unseen category with no bucket. A
        large table must be dense: this worker's rows then come in a scratch file.
        """
        if drift is not None:
            drift.rows += len(table)
        if isinstance(table, Table) and table.sparse is not None:
            return sparse_encoder(self, table.source.name)(table.sparse)
        return encode_dense(self, table, drift, threads)

    def to_json(self) -> dict[str, Any]:
        return {
            "version": min((column.version for column in self.columns), default=VERSION),
            "columns": [column.to_json() for column in self.columns],
            "layout": list(self.layout),
        }

    @classmethod
    def from_json(cls, record: Any) -> "Schema":
        try:
            if (version := msgspec.convert(record, _Versioned).version) > VERSION:
                raise GradwoodError(
                    f"The model's schema has version {version}, and this gradwood reads up to "
                    f"{VERSION}. Upgrade gradwood to open it."
                )
            stored = msgspec.convert(record, _SchemaRecord)
            columns = tuple(_kind_of(entry).from_json(entry, version) for entry in stored.columns)
            names = {column.name for column in columns}
            if len(names) < len(columns) or not names <= set(stored.layout):
                raise msgspec.ValidationError("its column names do not agree")
        except msgspec.ValidationError as error:
            raise GradwoodError(f"The model's schema is damaged: {error}.") from error
        return cls(columns, stored.layout)


def _kind_of(record: dict[str, Any]) -> type[Column]:
    for kind in KINDS:
        if kind.kind == record.get("kind"):
            return kind
    raise msgspec.ValidationError(f"a column's kind, {record.get('kind')!r}, is unknown")
