"""An open file, set of files or frame: its names, and its rows in batches."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from gradwood.runtime.errors import GradwoodError, Option, suggest
from gradwood.tables.files.input_file import InputFile
from gradwood.tables.files.partitions import partition_columns
from gradwood.tables.readers.base import (
    ALL_ROWS,
    SAMPLE_ROWS,
    PartReader,
    ReadRequest,
    RowBatch,
    Span,
    TrainedColumn,
)
from gradwood.tables.values.arrow import Arrow, RawColumn, common_type, concatenate
from gradwood.tables.values.names import NameIndex, fold
from gradwood.tables.values.numbers import decimal_marks
from gradwood.tables.values.options import ReadOptions
from gradwood.tables.values.wording import Advice, counted, listed

C = TypeVar("C", bound=TrainedColumn, covariant=True)
PartOpener = Callable[[int], PartReader]

_REPEATABLE = ("drop", "categorical", "text", "series", "keep")
_FORMAT_FLAGS = {  # for notes, which models store
    name: Option(name, False if name == "header" else None).as_flag()
    for name in ("encoding", "delimiter", "header", "skip_rows", "sheet")
}


class TrainedSchema(Protocol[C]):
    """A `Schema`, as the layers below it see one."""

    @property
    def columns(self) -> tuple[C, ...]: ...
    @property
    def layout(self) -> tuple[str, ...]: ...


class PartSummary(NamedTuple):
    """What a worker that has read a part sends to the others."""

    typed: bool
    options_used: tuple[str, ...]
    notes: list[str]


class Source:
    """Made by `open_source`. Its parts are a frame, or files whose columns are matched by name."""

    def __init__(
        self, name: str, open_part: PartOpener, files: list[InputFile], options: ReadOptions
    ) -> None:
        first = open_part(0)
        self.name, self.options, self.sparse = name or first.name, options, first.sparse
        self.sizes = [max(1, file.size) for file in files] or None
        self._files = files
        #: Each file's value for the keys of partition folders.
        self._partitions = {} if self.sparse else partition_columns([file.name for file in files])
        # A key with one value tells a new model nothing, and is a column only once it is asked for.
        stored = NameIndex(first.names, self.name)
        varying = [key for key, values in self._partitions.items() if len(values.unique()) > 1]
        self.names = [*first.names, *(key for key in varying if stored.get(key) is None)]
        self.usual_mark, self.default_target = first.usual_mark, first.default_target
        self.n_parts = max(1, len(files))
        #: The order of day and month that a column's first batch showed, for the later ones.
        self.date_orders: dict[str, str] = {}
        self._open_part, self._parts = open_part, {0: first}
        self._index = NameIndex(self.names, self.name)
        self._summaries: dict[int, PartSummary] = {}
        self._first_rows = [0]

    def part(self, index: int) -> PartReader:
        """Return a part, which is opened on first use."""
        if index not in self._parts:
            part = self._open_part(index)
            self._positions_in(part)
            self._parts[index] = part
        return self._parts[index]

    def summaries(self) -> dict[int, PartSummary]:
        return {
            index: PartSummary(part.typed, part.options_used, part.notes)
            for index, part in self._parts.items()
        } | self._summaries

    def merge(self, rows: Mapping[int, int], summaries: Iterable[dict[int, PartSummary]]) -> None:
        """Record each part's number of rows, and every worker's summaries."""
        self._first_rows = [0, *accumulate(rows.get(at, 0) for at in range(self.n_parts - 1))]
        # A worker that has read a part has more notes than one that has only opened it.
        pairs = [pair for by_part in summaries for pair in by_part.items()]
        self._summaries = dict(sorted(pairs, key=lambda pair: len(pair[1].notes)))

    @cached_property
    def typed(self) -> bool:
        return all(part.typed for part in self.summaries().values())

    @property
    def notes(self) -> list[str]:
        """What was skipped or assumed so far."""
        parts = [part for _, part in sorted(self.summaries().items())]
        unused = [  # no error, since a run's other file may need them
            f"{flag} does not apply to {self.name}."
            for name, flag in _FORMAT_FLAGS.items()
            if getattr(self.options, name) != getattr(ReadOptions, name)
            and not any(name in part.options_used for part in parts)
        ]
        return [*unused, *(note for part in parts for note in part.notes)]

    @cached_property
    def sample(self) -> list[Arrow]:
        """Columns that begin with the source's first rows."""
        heads: list[list[Arrow]] = []
        for index in range(self.n_parts):
            part = self.part(index)
            with self._watched(index):
                columns = part.sample()
            if columns:
                positions = sorted(self._positions_in(part).items())
                heads.append(
                    [columns[at] for name, at in positions if name not in self._partitions]
                )
            if sum(len(head[0]) for head in heads if head) >= SAMPLE_ROWS:
                break
        return [
            concatenate(chunks, common_type({chunk.type for chunk in chunks}))
            for chunks in zip(*heads, strict=True)
        ]

    @cached_property
    def decimal_marks(self) -> set[str]:
        """The decimal marks that the first rows show beyond doubt."""
        return decimal_marks(RawColumn(values[:SAMPLE_ROWS]) for values in self.sample)

    def has(self, name: str) -> bool:
        return self._get(name) is not None

    def find(self, name: str, purpose: str | Option = "") -> str:
        """Return the column that a user means by `name`. An error says what it was wanted for."""
        if (column := self._get(name)) is not None:
            return column
        names = [part.strip() for part in str(name).split(",")]
        option = purpose.name if isinstance(purpose, Option) else ""
        if option in _REPEATABLE and all(map(self.has, names)):
            raise GradwoodError(purpose, " takes separate names: give ", Option(option, names), ".")
        absent = f"{self.name} has no column {name!r}{' for ' if purpose else ''}"
        raise GradwoodError(absent, purpose, ".", *self._advice(str(name)))

    def match(self, schema: TrainedSchema[TrainedColumn]) -> dict[str, str]:
        """Return the column of this source for each one that the schema needs."""
        if self.sparse:
            return {}
        needed = [column.name for column in schema.columns if column.is_used]
        for name in needed:
            self._add_partition_column(name)
        if not self._parts[0].named:
            # With no names, columns stand as in training: all of them, or only the features.
            features = [column.name for column in schema.columns]
            for layout in (schema.layout, features):
                stored = [name for name in layout if name not in self._partitions]
                if len(stored) == len(self._parts[0].names):
                    by_position = dict(zip(stored, self._parts[0].names, strict=True))
                    return {name: by_position.get(name, name) for name in needed}
            if not all(map(self._index.get, needed)):
                raise GradwoodError(
                    f"{self.name} has {counted(len(self.names), 'column')} and no names. Without "
                    f"names it needs training's {len(features)} in order ({listed(features)}), or "
                    f"all {len(schema.layout)} with the target."
                )
        trained = set(schema.layout)
        matched = {
            name: match
            for name in needed
            if (match := self._index.get(name)) == name or (match and match not in trained)
        }
        if absent := [name for name in needed if name not in matched]:
            raise GradwoodError(
                f"{self.name} lacks the column{'s' * (len(absent) > 1)} {listed(absent)}, which "
                "the model needs.",
                *self._advice(absent[0], trained),
            )
        return matched

    def trained_columns(self, schema: TrainedSchema[C]) -> dict[str, C]:
        """Return the columns that the schema needs, by their names in this source."""
        names = self.match(schema)
        return {names[column.name]: column for column in schema.columns if column.name in names}

    def read_part(
        self,
        index: int,
        text: Iterable[str],
        rows: int,
        names: list[str],
        trained: Mapping[str, TrainedColumn],
        span: Span = ALL_ROWS,
    ) -> Iterator[RowBatch]:
        """Yield a part's batches that have rows. `ReadRequest` explains the arguments."""
        part = self.part(index)
        positions = self._positions_in(part)
        text = {*text, *(name for name, column in trained.items() if column.needs_text)}
        request = ReadRequest(
            tuple(positions[name] for name in names if name in positions),
            rows,
            frozenset(positions[name] for name in text if name in positions),
            {positions[name]: column for name, column in trained.items() if name in positions},
            span,
        )
        with self._watched(index):
            for batch in part.batches(request):
                if self._files:
                    self._files[index].check_unchanged()
                if batch.n_rows:
                    stored, files = iter(batch.columns), np.full(batch.n_rows, index)
                    columns = [
                        next(stored) if name in positions else self._partitions[name].take(files)
                        for name in names
                    ]
                    yield batch._replace(columns=columns)

    def start_part(self, index: int, first_row: int) -> None:
        """Record where a part begins, when parts are streamed in order."""
        self._first_rows[index:] = [first_row]

    def where(self, row: int) -> str:
        """Return the place of a row that has been read."""
        part = bisect_right(self._first_rows, row) - 1
        return self.part(part).where(row - self._first_rows[part])

    def _watched(self, index: int) -> AbstractContextManager[None]:
        return self._files[index].watched() if self._files else nullcontext()

    def _positions_in(self, part: PartReader) -> dict[str, int]:
        positions = {self._index.get(name) or name: at for at, name in enumerate(part.names)}
        differing = sorted((positions.keys() ^ set(self.names)) - self._partitions.keys())
        if differing or len(positions) != len(part.names):
            raise GradwoodError(
                f"{part.name} and {self._parts[0].name} have different columns: only one of them "
                f"has {listed(differing or part.names)}. Files read together must have the same."
            )
        return positions

    def _add_partition_column(self, name: str) -> None:
        key = NameIndex(self._partitions, self.name).get(name) if self._partitions else None
        if key is not None and self._index.get(name) is None:
            self.names = [*self.names, key]
            self._index = NameIndex(self.names, self.name)

    def _get(self, name: str) -> str | None:
        self._add_partition_column(name := str(name))
        if (column := self._index.get(name)) is not None or self._parts[0].named:
            return column
        if self.default_target and fold(name) in ("target", "y", "class"):
            return self.default_target
        position = re.fullmatch(r"(?:column)?([0-9]{1,9})", fold(name))
        if position and int(position[1]) < len(self.names):
            return self.names[int(position[1])]
        return None

    def _advice(self, name: str, taken: Iterable[str] = ()) -> Advice:
        if len(self.names) > 1 and fold(name) == fold(" ".join(self.names)):
            comma = Option("delimiter", ",")
            return " Its lines were divided at spaces: ", comma, " keeps them whole."
        if nearest := suggest(name, sorted(set(self.names) - set(taken))):
            return (nearest,)
        misread = () if len(set(self.names) & set(taken)) > 1 else self._parts[0].advice
        return f" Its columns are {listed(self.names)}.", *misread
