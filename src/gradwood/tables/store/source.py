"""An open file, set of files or frame: its names, and its rows in batches."""

import re
import shlex
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gradwood.runtime.errors import GradwoodError, suggest
from gradwood.tables.files.input_file import File
from gradwood.tables.files.partitions import partition_columns
from gradwood.tables.readers.base import SAMPLE_ROWS, WHOLE, Batch, Part, Request, Span
from gradwood.tables.schema.column import Column
from gradwood.tables.schema.schema import Schema
from gradwood.tables.store.table import Table
from gradwood.tables.values.arrow import Arrow, Cells, common_type, concatenate, texts
from gradwood.tables.values.names import NameIndex, fold
from gradwood.tables.values.numbers import decimal_marks
from gradwood.tables.values.options import ReadOptions
from gradwood.tables.values.wording import counted, listed

_BATCH_CELLS = 2_000_000
_MAX_BATCH_ROWS = 100_000
_REPEATABLE = ("--drop", "--categorical", "--keep")
_FORMAT_FLAGS = {
    "encoding": "--encoding",
    "delimiter": "--delimiter",
    "header": "--no-header",
    "skip_rows": "--skip-rows",
    "sheet": "--sheet",
}


class Facts(NamedTuple):
    """What a worker that has read a part can tell the others of it."""

    typed: bool
    options_used: tuple[str, ...]
    notes: list[str]


class Source:
    """Made by `open_source`. Several files are read one after another, matched by column name.

    files  none for a frame
    """

    def __init__(
        self,
        name: str,
        open_part: Callable[[int], Part],
        files: list[File],
        options: ReadOptions,
    ) -> None:
        first = open_part(0)
        self.name, self.options, self.sparse = name or first.name, options, first.sparse
        self.sizes = [max(1, file.size) for file in files] or None
        self._files = files
        #: Each file's value for the keys of partition folders.
        self._folders = {} if self.sparse else partition_columns([file.name for file in files])
        # A key with one value tells a new model nothing, and is a column only once it is asked for.
        own = NameIndex(first.names, self.name)
        varying = [key for key, values in self._folders.items() if len(values.unique()) > 1]
        self.names = [*first.names, *(key for key in varying if own.get(key) is None)]
        self.usual_mark, self.default_target = first.usual_mark, first.default_target
        self.n_parts = max(1, len(files))
        #: The order of day and month that a column's first batch showed, for the later ones.
        self.date_orders: dict[str, str] = {}
        self._open_part, self._parts = open_part, {0: first}
        self._index = NameIndex(self.names, self.name)
        self._told: dict[int, Facts] = {}
        self._first_rows = [0]

    def part(self, index: int) -> Part:
        """Return a part, which is opened on first use."""
        if index not in self._parts:
            part = self._open_part(index)
            self._positions_in(part)
            self._parts[index] = part
        return self._parts[index]

    def facts(self) -> dict[int, Facts]:
        own = {at: Facts(it.typed, it.options_used, it.notes) for at, it in self._parts.items()}
        return {**own, **self._told}

    def learn(self, rows: Mapping[int, int], told: Iterable[dict[int, Facts]]) -> None:
        """Take in each part's count of rows, and the facts that each worker has found."""
        self._first_rows = [0, *accumulate(rows.get(at, 0) for at in range(self.n_parts - 1))]
        # Whoever has read a part has more notes than one who has only opened it.
        pairs = [pair for facts in told for pair in facts.items()]
        self._told = dict(sorted(pairs, key=lambda pair: len(pair[1].notes)))

    @cached_property
    def typed(self) -> bool:
        return all(facts.typed for facts in self.facts().values())

    @property
    def notes(self) -> list[str]:
        """What was skipped or assumed so far."""
        parts = [facts for _, facts in sorted(self.facts().items())]
        unused = [  # no error, since a run's other file may need them
            f"{flag} does not apply to {self.name}."
            for field, flag in _FORMAT_FLAGS.items()
            if getattr(self.options, field) != getattr(ReadOptions, field)
            and not any(field in facts.options_used for facts in parts)
        ]
        return [*unused, *(note for facts in parts for note in facts.notes)]

    @cached_property
    def sample(self) -> list[Arrow]:
        """Columns that begin with the source's first rows."""
        heads: list[list[Arrow]] = []
        for index in range(self.n_parts):
            part = self.part(index)
            with self._files[index].watched() if self._files else nullcontext():
                columns = part.sample()
            if columns:
                positions = self._positions_in(part).items()
                heads.append(
                    [columns[at] for it, at in sorted(positions) if it not in self._folders]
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
        return decimal_marks(Cells(values[:SAMPLE_ROWS]) for values in self.sample)

    def has(self, name: str) -> bool:
        return self._get(name) is not None

    def find(self, name: str, flag: str = "") -> str:
        """Return the column that a user means by `name`, which they gave to `flag`."""
        found = self._get(name)
        if found is None:
            parts = [part.strip() for part in str(name).split(",")]
            if flag in _REPEATABLE and all(map(self.has, parts)):
                repeated = shlex.join(word for part in parts for word in (flag, part))
                raise GradwoodError(f"{flag} takes one column each time: give {repeated}.")
            asked = f" for {flag}" if flag else ""
            raise GradwoodError(f"{self.name} has no column {name!r}{asked}.{self._advice(name)}")
        return found

    def match(self, schema: Schema) -> dict[str, str]:
        """Return the column of this source for each one that the schema needs."""
        if self.sparse:
            return {}
        needed = [column.name for column in schema.columns if column.kind != "ignored"]
        for name in needed:
            self._adopt_folder(name)
        if not self._parts[0].named:
            # With no names, columns stand as in training: all of them, or only the features.
            features = [column.name for column in schema.columns]
            for layout in (schema.layout, features):
                stored = [name for name in layout if name not in self._folders]
                if len(stored) == len(self._parts[0].names):
                    by_position = dict(zip(stored, self._parts[0].names, strict=True))
                    return {name: by_position.get(name, name) for name in needed}
            if not all(map(self._index.get, needed)):
                raise GradwoodError(
                    f"{self.name} has {counted(len(self.names), 'column')} and no names. Without "
                    f"names it needs training's {len(features)} in order ({listed(features)}), or "
                    f"all {len(schema.layout)} with the target."
                )
        own = set(schema.layout)
        found = {name: self._index.get(name) for name in needed}
        matched = {
            name: match
            for name, match in found.items()
            if match is not None and (match == name or match not in own)
        }
        if absent := [name for name in needed if name not in matched]:
            raise GradwoodError(
                f"{self.name} lacks the column{'s' * (len(absent) > 1)} {listed(absent)}, which "
                f"the model needs.{self._advice(absent[0], own)}"
            )
        return matched

    def batches(
        self, schema: Schema | None = None, text: Iterable[str] = (), rows: int | None = None
    ) -> Iterator[Table]:
        """Yield the columns that a schema needs (or all), and those in `text`, `rows` at a time.

        There is always a batch, though it may have no rows.
        """
        as_written = {self.find(name) for name in text}
        names, trained = self.names, {}
        if schema is not None and not self.sparse:
            matched = self.match(schema)
            trained = {matched[it.name]: it for it in schema.columns if it.kind != "ignored"}
            as_written |= {
                name for name, it in trained.items() if it.kind != "numeric" or it.decimal == ","
            }
            names = [name for name in self.names if name in trained or name in as_written]
        # Each batch costs a few calls for every column, so wide tables need many rows in one.
        rows = rows or max(2048, min(_MAX_BATCH_ROWS, _BATCH_CELLS // max(1, len(self.names))))
        start = 0
        for index in range(self.n_parts):
            self._first_rows[index:] = [start]
            for batch in self.read_part(index, as_written, rows, names=names, trained=trained):
                columns = dict(zip(names, map(Cells, batch.columns), strict=True))
                yield Table(self, columns, range(start, start + batch.n_rows), batch.sparse)
                start += batch.n_rows
        if start == 0:
            yield Table(self, {name: Cells(texts([])) for name in names}, range(0))

    def read_part(
        self,
        index: int,
        text: Iterable[str],
        rows: int,
        span: Span = WHOLE,
        names: list[str] | None = None,
        trained: Mapping[str, Column] | None = None,
    ) -> Iterator[Batch]:
        """Yield a part's batches that have rows. `Request` explains the arguments."""
        part = self.part(index)
        positions = self._positions_in(part)
        names = self.names if names is None else names
        request = Request(
            tuple(positions[name] for name in names if name in positions),
            rows,
            frozenset(positions[name] for name in text if name in positions),
            {positions[name]: it for name, it in (trained or {}).items() if name in positions},
            span,
        )
        with self._files[index].watched() if self._files else nullcontext():
            for batch in part.batches(request):
                if self._files:
                    self._files[index].check_unchanged()
                if batch.n_rows:
                    stored, own = iter(batch.columns), np.full(batch.n_rows, index)
                    columns = [
                        next(stored) if name in positions else self._folders[name].take(own)
                        for name in names
                    ]
                    yield batch._replace(columns=columns)

    def where(self, row: int) -> str:
        """Return the place of a row that has been read."""
        part = bisect_right(self._first_rows, row) - 1
        return self.part(part).where(row - self._first_rows[part])

    def _positions_in(self, part: Part) -> dict[str, int]:
        positions = {self._index.get(name) or name: at for at, name in enumerate(part.names)}
        differing = sorted((positions.keys() ^ set(self.names)) - self._folders.keys())
        if differing or len(positions) != len(part.names):
            raise GradwoodError(
                f"{part.name} and {self._parts[0].name} have different columns: only one of them "
                f"has {listed(differing or part.names)}. Files read together must have the same."
            )
        return positions

    def _adopt_folder(self, name: str) -> None:
        key = NameIndex(self._folders, self.name).get(name) if self._folders else None
        if key is not None and self._index.get(name) is None:
            self.names = [*self.names, key]
            self._index = NameIndex(self.names, self.name)

    def _get(self, name: str) -> str | None:
        self._adopt_folder(name := str(name))
        found = self._index.get(name)
        if found is not None or self._parts[0].named:
            return found
        if self.default_target and fold(name) in ("target", "y", "class"):
            return self.default_target
        position = re.fullmatch(r"(?:column)?([0-9]{1,9})", fold(name))
        if position and int(position[1]) < len(self.names):
            return self.names[int(position[1])]
        return None

    def _advice(self, name: str, taken: Iterable[str] = ()) -> str:
        if len(self.names) > 1 and fold(str(name)) == fold(" ".join(self.names)):
            return " Its lines were divided at spaces: --delimiter , keeps them whole."
        if nearest := suggest(str(name), sorted(set(self.names) - set(taken))):
            return nearest
        misread = "" if len(set(self.names) & set(taken)) > 1 else self._parts[0].advice
        return f" Its columns are {listed(self.names)}.{misread}"
