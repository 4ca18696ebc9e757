"""Labelled rows as plain arrays: what is left of a table once its schema has been applied.

Every worker has all the rows of a small table. Those of a large one are divided among the workers
and lie in scratch files, so they are read a span at a time, and what spans them is a collective.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from gradwood.matrix.forms import Batches, Matrix, SparseRows, whole
from gradwood.metrics.sums import ALONE
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for, uniforms
from gradwood.runtime.workers import Workers, current

#: Gives a value for each of this worker's rows in a span.
ByRow = Callable[[slice], Array]

_SPAN_ROWS, _BLOCK_CELLS = 2**18, 2**20


class View(Batches):
    """A matrix that is worked out as it is read. `take` gives the rows at any positions."""

    def __init__(
        self, shape: tuple[int, int], take: Callable[[Array], Matrix], entries: int | None = None
    ) -> None:
        """`entries` is the number in a typical row, if the matrix is sparse."""
        n_rows, step = shape[0], max(1, _BLOCK_CELLS // (entries or shape[1] or 1))
        starts = range(0, n_rows, step)
        super().__init__(
            shape,
            lambda: (take(np.arange(start, min(start + step, n_rows))) for start in starts),
            entries is not None,
        )
        self.take, self.entries = take, entries


@dataclass(frozen=True)
class Rows:
    """
    x        (n, features)
    labels   (n,) float64: numbers, or positions among the classes
    weights  (n,) float64, or None
    queries  (n,) int64, or None. Each query's rows lie together.
    groups   (n,) int64, or None. Equal for rows that validation keeps together; in a small table,
             numbers from 0.
    identities  (n,) uint64, or None: a hash of the cells that `x` doesn't show
    place    None if these are all the rows. Else they are a worker's share of a large table: this
             is the overall index of the first and the total, and `x` is a View.
    """

    x: Matrix | View
    labels: Array
    weights: Array | None = None
    queries: Array | None = None
    groups: Array | None = None
    identities: Array | None = None
    place: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if self.place is not None and not isinstance(self.x, View):
            x = whole(self.x)
            entries = len(x.values) // max(1, len(self)) + 1 if isinstance(x, SparseRows) else None
            view = View((len(self), x.shape[1]), lambda positions: take_rows(x, positions), entries)
            object.__setattr__(self, "x", view)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def total(self) -> int:
        """The number of rows on all workers."""
        return len(self) if self.place is None else self.place[1]

    @property
    def workers(self) -> Workers:
        """The group that the rows are divided among."""
        return ALONE if self.place is None else current()

    def spans(self) -> list[slice]:
        """Return at least one slice, and enough that temporaries for one are small."""
        size = max(1, len(self))
        step = size if self.place is None else _SPAN_ROWS
        return [slice(start, min(start + step, len(self))) for start in range(0, size, step)]

    def allocate(self, shape: int | tuple[int, ...], dtype: npt.DTypeLike) -> Array:
        """Return zeros for something that grows with the rows, kept where they are."""
        if self.place is None:
            return np.zeros(shape, dtype)
        return scratch.zeros(shape, dtype, folder=scratch.folder())

    def column(self, values: ByRow, dtype: npt.DTypeLike) -> Array:
        """Return the values of all spans as one array."""
        found = self.allocate(len(self), dtype)
        for span in self.spans():
            found[span] = values(span)
        return found

    def positions(self, chosen: ByRow) -> Array:
        """Return the positions of the chosen rows."""
        marks = self.column(chosen, bool)
        found, at = self.allocate(int(np.count_nonzero(marks)), np.intp), 0
        for span in self.spans():
            own = np.flatnonzero(marks[span]) + span.start
            found[at : at + len(own)] = own
            at += len(own)
        return found

    def draws(self, key: np.uint64, units: Array | None) -> ByRow:
        """Return a random number in [0, 1) for each row, by its unit or else its overall index."""
        first = 0 if self.place is None else self.place[0]
        if units is None:
            return lambda span: uniforms(key, np.arange(first + span.start, first + span.stop))
        return lambda span: uniforms(key, units[span])

    def cutoff(self, values: ByRow, count: int) -> float:
        """Return the highest of the `count` lowest values."""

        def lowest(parts: list[Array]) -> Array:
            both = np.concatenate(parts)
            return both if len(both) <= count else np.partition(both, count - 1)[:count]

        kept = np.empty(0)
        for span in self.spans():
            kept = lowest([kept, values(span)])
        return float(lowest(self.workers.gather(kept)).max())

    def take(self, positions: Array) -> "Rows":
        """Return some of this worker's rows, in memory."""
        return Rows(
            take_rows(self.x, positions),
            *(None if it is None else it[positions] for it in self._columns),  # type: ignore[arg-type]
        )

    def where(self, chosen: ByRow) -> "Rows":
        """Return the chosen rows, which stay with their workers."""
        positions, x = self.positions(chosen), self.x
        if not isinstance(x, View):
            return self.take(positions)

        def part(values: Array | None) -> Array | None:
            if values is None:
                return None
            # Any other mode would fill a buffer of the same size first.
            return values.take(
                positions, out=self.allocate(len(positions), values.dtype), mode="clip"
            )

        view = View((len(positions), x.shape[1]), lambda own: x.take(positions[own]), x.entries)
        place = self.workers.place(len(positions))
        return Rows(view, *map(part, self._columns), place=place)  # type: ignore[arg-type,misc]

    def changed(self, change: Callable[[Matrix, Array | slice], Matrix], width: int) -> "Rows":
        """Return the rows with `change(x, positions)`, dense and of `width`, for their features."""
        if not isinstance(x := self.x, View):
            return replace(self, x=change(x, slice(None)))
        return replace(self, x=View((len(self), width), lambda own: change(x.take(own), own)))

    def sample(self, size: int) -> "Rows":
        """Return about `size` rows, always the same ones, with their queries whole.

        They are in memory, and every worker gets them all.
        """
        if self.total > size:
            draws = self.draws(key_for("sample"), self.queries)
            cutoff = self.cutoff(draws, size)
            own = self.take(self.positions(lambda span: draws(span) <= cutoff))
        else:
            own = self if self.place is None else self.take(np.arange(len(self)))
        return join(self.workers.gather(own))

    def without_features(self) -> "Rows":
        return replace(self, x=np.empty((len(self), 0), np.float32))

    def share(self) -> "Rows":
        """Return this worker's part of the rows, with its queries whole."""
        workers = current()
        if self.place is not None or workers.size == 1:
            return self
        ends = np.array([workers.rank, workers.rank + 1]) * len(self) // workers.size
        if (bounds := self.query_bounds()) is not None:
            ends = bounds[np.searchsorted(bounds, ends)]
        return self.take(np.arange(*ends))

    def query_bounds(self) -> Array | None:
        """Return where each query starts, and where the last one ends."""
        if (queries := self.queries) is None:
            return None

        def starts(span: slice) -> Array:
            before = queries[span.start - 1 : span.start] if span.start else ~queries[:1]
            return np.diff(queries[span], prepend=before) != 0

        return np.append(self.positions(starts), len(self))

    def unit_weights(self) -> Array | None:
        """Return weights as the engine takes them: one a row, or one a query if there are any."""
        if self.weights is None or (bounds := self.query_bounds()) is None:
            return self.weights
        return self.weights[bounds[:-1]]

    @property
    def _columns(self) -> tuple[Array | None, ...]:
        return self.labels, self.weights, self.queries, self.groups, self.identities


def join(parts: Sequence[Rows]) -> Rows:
    """Return rows that are in memory, one part after another."""
    if len(parts) == 1:
        return parts[0]
    x: Matrix
    if isinstance(parts[0].x, SparseRows):
        x = SparseRows.stack([part.x for part in parts])  # type: ignore[misc]
    else:
        x = np.concatenate([dense(part.x) for part in parts])
    columns = zip(*(part._columns for part in parts), strict=True)
    return Rows(x, *(None if it[0] is None else np.concatenate(it) for it in columns))  # type: ignore[arg-type]


def take_rows(x: Matrix | View, positions: Array) -> Matrix:
    if isinstance(x, View):
        return x.take(positions)
    if isinstance(x, SparseRows):
        return x.take(positions)
    if x.flags.f_contiguous:
        return np.take(x.T, positions, axis=1).T
    return np.take(x, positions, axis=0) if x.flags.c_contiguous else x[positions]


def feature_values(x: Matrix | View, feature: int) -> Array:
    """Return one column of the matrix, with NaN where it is missing."""
    if not isinstance(x := whole(x), SparseRows):
        return x[:, feature]
    entries = np.flatnonzero(x.columns == feature)
    values = np.full(x.shape[0], np.nan, np.float32)
    values[np.searchsorted(x.starts, entries, side="right") - 1] = x.values[entries]
    return values


def dense(x: Matrix | View) -> Array:
    if not isinstance(x := whole(x), SparseRows):
        return x
    cells = np.full(x.shape, np.nan, np.float32)
    cells[np.repeat(np.arange(x.shape[0]), np.diff(x.starts)), x.columns] = x.values
    return cells
