"""Reading a source once: each worker its share, into memory or, if it is large, onto disk."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa

from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import Workers, current
from gradwood.tables.readers.base import SAMPLE_ROWS, WHOLE, Span
from gradwood.tables.schema.column import Column
from gradwood.tables.store.source import Facts, Source
from gradwood.tables.store.spilled_table import SPARSE, Share, Stored
from gradwood.tables.store.spool import Spool
from gradwood.tables.store.table import ShardedTable, Table
from gradwood.tables.values.arrow import Arrow, Cells, common_type, concatenate, is_text
from gradwood.tables.values.wording import listed

_SMALL_CELLS = 10_000_000
_FEW_ROWS, _SMALL_CELLS_IN_FEW_ROWS = 150_000, 30_000_000
_BATCH_CELLS, _MIN_BATCH_ROWS, _MAX_BATCH_ROWS = 4_000_000, 2048, 2**17


#: What a model knows of the source's columns, by their names there.
Trained = Mapping[str, Column] | None


def read_table(source: Source, text: Iterable[str] = (), trained: Trained = None) -> Table:
    """Return every row. The columns in `text` keep their spelling, even if they are numbers."""
    return _Loaded(source, text, trained, Workers(), whole=True).table()


def read_share(source: Source, text: Iterable[str] = (), trained: Trained = None) -> ShardedTable:
    """Return all the rows of a small table, and this worker's of a large one. It is collective."""
    loaded = _Loaded(source, text, trained, current(), whole=False)
    return loaded.table() if _is_small(loaded.total, loaded.cells) else loaded.share()


def _is_small(rows: int, cells: int) -> bool:
    return cells <= (_SMALL_CELLS_IN_FEW_ROWS if rows <= _FEW_ROWS else _SMALL_CELLS)


class _Report(NamedTuple):
    """What one worker has read."""

    rows: Counter[int]  # by part
    cells: int
    types: dict[str, dict[Any, bool]]  # for each column's types, whether any value has it
    guessed: set[str]  # columns of a text file that were read as numbers
    facts: dict[int, Facts]


class _Loaded:
    def __init__(
        self, source: Source, text: Iterable[str], trained: Trained, workers: Workers, whole: bool
    ) -> None:
        self._source, self._workers, self._whole = source, workers, whole
        self._trained = trained
        self._batches: list[Stored] = []
        _agree_on_source(source, workers)
        self._text = {source.find(name) for name in text}
        while True:
            reports = workers.on_each(self._read)
            self._types = {name: _type_of(name, reports) for name in source.names}
            # A number has lost its spelling, which matters if its column turns out to be text.
            lost = {name for it in reports for name in it.guessed if is_text(self._types[name])}
            if lost <= self._text:
                break
            self._text |= lost
        counts = [report.rows.total() for report in reports]
        self._first, self.total = sum(counts[: workers.rank]), sum(counts)
        self.cells = sum(report.cells for report in reports)
        if self.total == 0:
            raise GradwoodError(f"{source.name} is empty: it has column names and no rows.")
        source.learn(sum((it.rows for it in reports), Counter()), [it.facts for it in reports])
        if workers.size > 1 and source.sizes is None:
            self._share_first_rows()

    def table(self) -> Table:
        names = [*self._types, *[SPARSE] * self._source.sparse]
        chunks = {name: [batch.column(name) for batch in self._batches] for name in names}
        if self._workers.size > 1:
            shares = self._workers.gather(
                {name: self._packed(name, chunks[name]) for name in names}
            )
            chunks = {name: [chunk for share in shares for chunk in share[name]] for name in names}
        columns = {
            name: Cells(concatenate(chunks[name], kind)) for name, kind in self._types.items()
        }
        sparse = SparseRows.stack(chunks[SPARSE]) if self._source.sparse else None
        return Table(self._source, columns, range(self.total), sparse)

    def share(self) -> Share:
        return Share(self._source, self._workers, self._batches, self._types, self._first)

    def _read(self) -> _Report:
        source, self._batches = self._source, []
        report = _Report(Counter(), 0, {name: {} for name in source.names}, set(), {})
        spool, cells = Spool(in_memory=self._whole or source.sizes is None), 0
        batch_rows = _BATCH_CELLS // len(source.names)
        batch_rows = max(_MIN_BATCH_ROWS, min(_MAX_BATCH_ROWS, batch_rows))
        for index, span in _spans(source, self._workers):
            part, start, entries = source.part(index), len(self._batches), 0
            for batch in source.read_part(index, self._text, batch_rows, span, None, self._trained):
                columns: dict[str, Any] = dict(zip(source.names, batch.columns, strict=True))
                for name, values in columns.items():
                    types = report.types[name]
                    types[values.type] = types.get(values.type) or values.null_count < len(values)
                    if part.guesses_types and not is_text(values.type):
                        report.guessed.add(name)
                sizes = {name: values.nbytes for name, values in columns.items()}
                if batch.sparse is not None:
                    columns[SPARSE] = batch.sparse
                    entries += len(batch.sparse.values)
                tickets = {name: spool.put(values) for name, values in columns.items()}
                self._batches.append(Stored(tickets, sizes, range(batch.n_rows)))
            if not part.divisible:
                _narrow(self._batches[start:], span)
            report.rows[index] = sum(len(stored.rows) for stored in self._batches[start:])
            cells += entries * (span.start == 0)  # once, though several workers may read the file
        self._batches = [stored for stored in self._batches if stored.rows]
        cells += report.rows.total() * len(source.names)
        return report._replace(cells=cells, facts=source.facts())

    def _packed(self, name: str, chunks: list[Any]) -> list[Any]:
        """Return chunks to send. A slice would travel with all that it was cut from."""
        if name == SPARSE or not chunks:
            return chunks
        return [pa.concat_arrays([it]) for it in concatenate(chunks, self._types[name]).chunks]

    def _share_first_rows(self) -> None:
        """Give every worker the first rows of all their frames, which show the decimal marks."""
        names = [name for name, kind in self._types.items() if is_text(kind)]

        def head(name: str) -> Arrow:
            chunks = [batch.column(name)[:SAMPLE_ROWS] for batch in self._batches[:SAMPLE_ROWS]]
            return self._packed(name, [concatenate(chunks, self._types[name])[:SAMPLE_ROWS]])

        heads = self._workers.gather([head(name) for name in names])
        self._source.sample = [
            concatenate([chunk for chunks in column for chunk in chunks], pa.large_string())
            for column in zip(*heads, strict=True)
        ]


def _type_of(name: str, reports: list[_Report]) -> Any:
    found = [pair for report in reports for pair in report.types[name].items()]
    with_values = {kind for kind, has_values in found if has_values}
    if len(with_values) > 1 and all(map(pa.types.is_temporal, with_values)):
        with suppress(pa.ArrowException):  # the finest of their units
            schemas = [pa.schema([("", kind)]) for kind in with_values]
            return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    return common_type(with_values or {found[0][0] if found else pa.large_string()})


def _agree_on_source(source: Source, workers: Workers) -> None:
    (names, sizes), *others = workers.gather((source.names, source.sizes))
    for rank, (other_names, other_sizes) in enumerate(others, 1):
        if other_sizes != sizes:
            raise GradwoodError(
                f"Workers 0 and {rank} find different files to read. Each must be able to "
                "see all of the same files, though it reads only its share."
            )
        if differing := sorted(set(names) ^ set(other_names)):
            raise GradwoodError(
                f"The tables of workers 0 and {rank} have different columns: only one of them has "
                f"{listed(differing)}. Give each the same, even if it has no rows."
            )
    source.names = names


def _spans(source: Source, workers: Workers) -> Iterator[tuple[int, Span]]:
    """Yield the parts that a worker reads, and which of their rows. Each gets as many bytes."""
    if source.sizes is None:  # a frame is the worker's own
        yield 0, WHOLE
        return
    ends = list(accumulate(source.sizes))
    low, high = (Fraction(ends[-1] * (workers.rank + it), workers.size) for it in (0, 1))
    by_rows = source.part(0).divisible or len(ends) < workers.size
    for index, (end, size) in enumerate(zip(ends, source.sizes, strict=True)):
        start = end - size
        span = Span(max((low - start) / size, WHOLE.start), min((high - start) / size, WHOLE.stop))
        if by_rows and span.start < span.stop:
            yield index, span
        elif not by_rows and low <= start + Fraction(size, 2) < high:
            yield index, WHOLE


def _narrow(batches: list[Stored], span: Span) -> None:
    """Keep a span of a file's rows, now that their number is known."""
    first, last = span.of(sum(len(batch.rows) for batch in batches))
    for batch in batches:
        size = len(batch.rows)
        batch.rows = batch.rows[max(first, 0) : max(last, 0)]
        first, last = first - size, last - size
