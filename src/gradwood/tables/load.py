"""Reading a source: in batches, into memory or, if it is large, each worker's shard onto disk."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa

from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import Workers, current
from gradwood.tables.readers.base import ALL_ROWS, SAMPLE_ROWS, Span, TrainedColumn
from gradwood.tables.store.source import PartSummary, Source, TrainedSchema
from gradwood.tables.store.spilled_table import SPARSE, SpilledTable, StoredBatch
from gradwood.tables.store.spool import Spool
from gradwood.tables.store.table import ShardedTable, Table
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import Arrow, RawColumn, common_type, concatenate, is_text, texts
from gradwood.tables.values.wording import listed

_SMALL_CELLS = 10_000_000
_FEW_ROWS, _SMALL_CELLS_IN_FEW_ROWS = 150_000, 30_000_000
# Reading text by its words takes several copies of it. A cell's first bytes count as the cell.
_SMALL_PROSE_BYTES, _CELL_BYTES = 100_000_000, 32
_BATCH_CELLS, _MIN_BATCH_ROWS, _MAX_BATCH_ROWS = 4_000_000, 2048, 2**17
_STREAMED_CELLS, _MAX_STREAMED_ROWS = 2_000_000, 100_000

#: A model's columns, by their names in the source.
TrainedByName = Mapping[str, TrainedColumn] | None


def read_table(source: Source, text: Iterable[str] = (), trained: TrainedByName = None) -> Table:
    """Return every row. The columns in `text` keep their spelling, even if they are numbers."""
    return _Loader(source, text, trained, None).table()


def read_sharded(
    source: Source, text: Iterable[str] = (), trained: TrainedByName = None, reads_text: bool = True
) -> ShardedTable:
    """Return all the rows of a small table, or this worker's of a large one. It is collective."""
    loader = _Loader(source, text, trained, current())
    is_small = _is_small(loader.n_rows, loader.n_cells, loader.prose_bytes * reads_text)
    return loader.table() if is_small else loader.spilled()


def read_batches(
    source: Source,
    schema: TrainedSchema[TrainedColumn] | None = None,
    text: Iterable[str] = (),
    rows: int | None = None,
) -> Iterator[Table]:
    """Yield the columns that a schema needs (or all), and those in `text`, `rows` at a time.

    There is always a batch, though it may have no rows.
    """
    text = {source.find(name) for name in text}
    names, trained = source.names, {}
    if schema is not None and not source.sparse:
        trained = source.trained_columns(schema)
        names = [name for name in source.names if name in trained or name in text]
    # Each batch costs a few calls for every column, so wide tables need many rows in one.
    rows = rows or max(2048, min(_MAX_STREAMED_ROWS, _STREAMED_CELLS // max(1, len(source.names))))
    start = 0
    for index in range(source.n_parts):
        source.start_part(index, start)
        for batch in source.read_part(index, text, rows, names, trained):
            columns = dict(zip(names, map(RawColumn, batch.columns), strict=True))
            yield Table(source, columns, range(start, start + batch.n_rows), batch.sparse)
            start += batch.n_rows
    if start == 0:
        yield Table(source, {name: RawColumn(texts([])) for name in names}, range(0))


def _is_small(rows: int, cells: int, prose_bytes: int) -> bool:
    most_cells = _SMALL_CELLS_IN_FEW_ROWS if rows <= _FEW_ROWS else _SMALL_CELLS
    return cells <= most_cells and prose_bytes <= _SMALL_PROSE_BYTES


def _prose_bytes(values: Arrow) -> int:
    """Return the size of the text that follows each cell's first bytes."""
    if not is_text(values.type):
        return 0
    lengths = pc.binary_length(values).fill_null(0).to_numpy()
    return int((lengths - _CELL_BYTES).clip(0).sum())


class _WorkerReport(NamedTuple):
    """What one worker has read."""

    rows: Counter[int]  # by part
    cells: int
    prose_bytes: int
    types: dict[str, dict[Any, bool]]  # for each column's types, whether any value has it
    guessed: set[str]  # columns of a text file that were read as numbers
    summaries: dict[int, PartSummary]


class _Loader:
    """Reads a source among workers. With none, it reads all the rows into memory."""

    def __init__(
        self, source: Source, text: Iterable[str], trained: TrainedByName, workers: Workers | None
    ) -> None:
        self._in_memory, workers = workers is None or source.sizes is None, workers or Workers()
        self._source, self._workers, self._trained = source, workers, trained or {}
        self._batches: list[StoredBatch] = []
        _agree_on_source(source, workers)
        self._text = {source.find(name) for name in text}
        while True:
            reports = workers.on_each(self._read)
            self._types = {name: _type_of(name, reports) for name in source.names}
            # A number has lost its spelling, which matters if its column turns out to be text.
            guessed = set().union(*(report.guessed for report in reports))
            lost = {name for name in guessed if is_text(self._types[name])}
            if lost <= self._text:
                break
            self._text |= lost
        counts = [report.rows.total() for report in reports]
        self._first, self.n_rows = sum(counts[: workers.rank]), sum(counts)
        self.n_cells = sum(report.cells for report in reports)
        self.prose_bytes = sum(report.prose_bytes for report in reports)
        if self.n_rows == 0:
            raise GradwoodError(f"{source.name} is empty: it has column names and no rows.")
        part_rows = sum((report.rows for report in reports), Counter[int]())
        source.merge(part_rows, [report.summaries for report in reports])
        if workers.size > 1 and source.sizes is None:
            self._gather_sample()

    def table(self) -> Table:
        names = [*self._types, *[SPARSE] * self._source.sparse]
        chunks = {name: [batch.column(name) for batch in self._batches] for name in names}
        if self._workers.size > 1:
            sent = self._workers.gather({name: self._packed(name, chunks[name]) for name in names})
            chunks = {name: [chunk for shard in sent for chunk in shard[name]] for name in names}
        columns = {
            name: RawColumn(concatenate(chunks[name], kind)) for name, kind in self._types.items()
        }
        sparse = SparseRows.stack(chunks[SPARSE]) if self._source.sparse else None
        return Table(self._source, columns, range(self.n_rows), sparse)

    def spilled(self) -> SpilledTable:
        return SpilledTable(self._source, self._workers, self._batches, self._types, self._first)

    def _read(self) -> _WorkerReport:
        source, names, self._batches = self._source, self._source.names, []
        report = _WorkerReport(Counter(), 0, 0, {name: {} for name in names}, set(), {})
        spool, cells, prose = Spool(self._in_memory), 0, 0
        n_rows = max(_MIN_BATCH_ROWS, min(_MAX_BATCH_ROWS, _BATCH_CELLS // len(names)))
        for index, span in _spans(source, self._workers):
            part, start, entries = source.part(index), len(self._batches), 0
            for batch in source.read_part(index, self._text, n_rows, names, self._trained, span):
                columns: dict[str, Any] = dict(zip(names, batch.columns, strict=True))
                for name, values in columns.items():
                    types = report.types[name]
                    types[values.type] = types.get(values.type) or values.null_count < len(values)
                    if part.guesses_types and not is_text(values.type):
                        report.guessed.add(name)
                if part.divisible or span.start == 0:  # or else another worker counts these rows
                    prose += sum(map(_prose_bytes, batch.columns))
                sizes = {name: values.nbytes for name, values in columns.items()}
                if batch.sparse is not None:
                    columns[SPARSE] = batch.sparse
                    entries += len(batch.sparse.values)
                tickets = {name: spool.put(values) for name, values in columns.items()}
                self._batches.append(StoredBatch(tickets, sizes, range(batch.n_rows)))
            if not part.divisible:
                _narrow(self._batches[start:], span)
            report.rows[index] = sum(len(stored.rows) for stored in self._batches[start:])
            cells += entries * (span.start == 0)  # once, though several workers may read the file
        self._batches = [stored for stored in self._batches if stored.rows]
        cells += report.rows.total() * len(names)
        return report._replace(cells=cells, prose_bytes=prose, summaries=source.summaries())

    def _packed(self, name: str, chunks: list[Any]) -> list[Any]:
        """Return chunks to send. A slice would travel with all that it was cut from."""
        if name == SPARSE or not chunks:
            return chunks
        chunks = concatenate(chunks, self._types[name]).chunks
        return [pa.concat_arrays([chunk]) for chunk in chunks]

    def _gather_sample(self) -> None:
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


def _type_of(name: str, reports: list[_WorkerReport]) -> Any:
    types = [pair for report in reports for pair in report.types[name].items()]
    with_values = {kind for kind, has_values in types if has_values}
    return common_type(with_values or {types[0][0] if types else pa.large_string()})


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
    if source.sizes is None:  # each worker has its own frame
        yield 0, ALL_ROWS
        return
    ends = list(accumulate(source.sizes))
    low, high = (Fraction(ends[-1] * (workers.rank + end), workers.size) for end in (0, 1))
    by_rows = source.part(0).divisible or len(ends) < workers.size
    for index, (end, size) in enumerate(zip(ends, source.sizes, strict=True)):
        start = end - size
        span = Span(max(low - start, Fraction(0)) / size, min((high - start) / size, Fraction(1)))
        if by_rows and span.start < span.stop:
            yield index, span
        elif not by_rows and low <= start + Fraction(size, 2) < high:
            yield index, ALL_ROWS


def _narrow(batches: list[StoredBatch], span: Span) -> None:
    """Keep a span of a file's rows, now that their number is known."""
    first, last = span.of(sum(len(batch.rows) for batch in batches))
    for batch in batches:
        size = len(batch.rows)
        batch.rows = batch.rows[max(first, 0) : max(last, 0)]
        first, last = first - size, last - size
