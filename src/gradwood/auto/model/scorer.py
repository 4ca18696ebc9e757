"""Encodes raw rows for a model: one dict, or a table's batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gradwood.auto.data.encoder import Encoding
from gradwood.auto.model.gw_file import Contents
from gradwood.auto.model.lightgbm_file import check_source, with_thresholds
from gradwood.auto.model.monitor.drift import Comparison
from gradwood.auto.model.xgboost_file import complete_category_names
from gradwood.auto.options.reading import Names, Reading, find_columns, open_table
from gradwood.matrix.forms import Matrix
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.tables import Drift, Schema, Source, Table, read_batches
from gradwood.tables.readers.frames import arrow_column, is_scalar
from gradwood.tables.schema.row_encoder import RowEncoder
from gradwood.tables.values.arrow import Arrow
from gradwood.tables.values.wording import listed

_SCALARS = {str, float, int, bool, type(None)}


class Inputs(NamedTuple):
    """A batch of encoded rows. `cells` gives one of the source's columns, as it was read."""

    x: Matrix
    exposures: Array | None
    cells: Callable[[str], Arrow]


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

    def encode(self, batch: Table) -> tuple[Inputs, Drift]:
        """Return the encoded rows, and how they differ from the training rows."""
        drift, threads = Drift(), self.contents.blend.first.threads
        x, names = (
            self.encoding.matrix(batch, threads, drift),
            batch.source.match(self.encoding.schema),
        )
        return Inputs(
            x, self.encoding.exposures(batch, drift), lambda it: batch.column(names.get(it, it))
        ), drift


@dataclass
class Messages:
    """What reading a table had to say. They are data, so that a server can return them."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Reader:
    """Encodes any table for a model, in batches. Threads may share it."""

    def __init__(self, contents: Contents, by_position: bool = False) -> None:
        if (trees := contents.blend.trees) is not None:
            contents = replace(contents, encoding=with_thresholds(contents.encoding, trees.model))
        self._contents, self._by_position = contents, by_position
        # XGBoost's files may cut the names of categories short, and then need a whole batch.
        has_short_cut = contents.training is not None
        self._row_encoder = RowEncoder(contents.encoding.schema) if has_short_cut else None
        exposure = contents.encoding.exposure
        self._exposure = exposure.value_encoder() if exposure else None

    def row(self, table: Any, messages: Messages) -> Inputs | None:
        """Encode a dict of scalars the quick way, or return None."""
        if type(table) is not dict or self._row_encoder is None:
            return None
        if not all(map(_SCALARS.__contains__, map(type, table.values()))) and not all(
            map(is_scalar, table.values())
        ):
            return None
        exposures = None
        if (column := self._contents.encoding.exposure) is not None:
            exposure = self._exposure(table.get(column.name)) if self._exposure else None
            if exposure is None or not exposure >= 0:
                return None
            exposures = np.array([exposure], np.float64)
        if (encoded := self._row_encoder.encode(table)) is None:
            return None
        messages.warnings += encoded[1]
        return Inputs(encoded[0], exposures, lambda name: arrow_column([table[name]]))

    def batches(
        self, table: Any, reading: Reading, messages: Messages, keep: Names = ()
    ) -> Iterator[tuple[Inputs, dict[str, Arrow]]]:
        """Yield each batch and its kept columns. The messages are whole once they end."""
        if not (reading or keep) and (inputs := self.row(table, messages)):
            yield inputs, {}
            return
        contents, total = self._contents, Drift()
        exposure = contents.encoding.exposure
        comparison = contents.profile and Comparison(contents.profile, contents.encoding)
        with open_table(table, reading, contents.blend.first.threads) as source:
            names = find_columns(source, keep, "keep")
            as_text = names + ([source.find(exposure.name, "the exposure")] if exposure else [])
            scorer = Scorer.bind(contents, source, self._by_position)
            for batch in read_batches(source, scorer.encoding.schema, text=as_text):
                scorer = scorer.with_categories_of(batch)
                inputs, drift = scorer.encode(batch)
                total.merge(drift)
                if comparison:
                    comparison.glance(inputs.x, inputs.exposures)
                yield inputs, {name: batch.column(name) for name in names}
            messages.notes += source.notes
        messages.warnings += total.warnings()
        for name, warning in comparison.gross_changes().items() if comparison else ():
            if not any(earlier.startswith(f"Column {name!r} ") for earlier in messages.warnings):
                messages.warnings.append(warning)
