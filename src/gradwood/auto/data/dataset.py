"""Labelled rows as plain arrays: a table after its schema has encoded it.

Every worker has all the rows of a small table. Those of a large one are divided among the workers
and lie in scratch files, so they are read a span at a time, and any reduction is a collective.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import numpy.typing as npt

from gradwood.matrix.forms import Matrix, concatenate, take_rows, to_dense
from gradwood.matrix.row_view import RowView
from gradwood.matrix.shard import UNSHARDED, RowShard, Sharded
from gradwood.runtime import scratch
from gradwood.runtime.arrays import Array
from gradwood.runtime.counter_rng import key_for, uniforms
from gradwood.runtime.workers import current

#: Gives a value for each of this worker's rows in a span.
ByRow = Callable[[slice], Array]


@dataclass(frozen=True)
class Rows(Sharded):
    """
    x        (n, features)
    labels   (n,) float64: numbers, or positions among the classes
    weights  (n,) float64, or None
    queries  (n,) int64, or None. Each query's rows lie together.
    groups   (n,) int64, or None. Equal for rows that validation keeps together; in a small table,
             numbers from 0.
    identities  (n,) uint64, or None: a hash of the cells that `x` doesn't show
    times    (n,) float64, or None: what a split by time orders the rows by
    source_rows  (n,) int64, or None: each row's position in its file or frame
    exposures  (n,) float64, or None. The labels are then rates, and the weights include these.
    durations  (n,) float64, or None: survival times, negated if censored. The labels are then
             each row's events less those expected, for all that needs a plain number.
    origins  (n,) int64, or None: each row's index in the table, where its text is
    margins  (n,) float32, or None: what the trees add to, such as a trend
    shard    where these rows lie in a large table, whose `x` is a RowView
    """

    x: Matrix | RowView
    labels: Array
    weights: Array | None = None
    queries: Array | None = None
    groups: Array | None = None
    identities: Array | None = None
    times: Array | None = None
    source_rows: Array | None = None
    exposures: Array | None = None
    durations: Array | None = None
    origins: Array | None = None
    margins: Array | None = None
    shard: RowShard = UNSHARDED

    def __post_init__(self) -> None:
        if self.large:
            object.__setattr__(self, "x", RowView.of(self.x))

    def __len__(self) -> int:
        return len(self.labels)

    def spans(self) -> list[slice]:
        """Return at least one slice: only one, if the rows are in memory."""
        return super().spans() if self.large and len(self) else [slice(0, len(self))]

    def allocate(self, shape: int | tuple[int, ...], dtype: npt.DTypeLike) -> Array:
        """Return zeros for an array that grows with the rows: on disk, if the rows are."""
        if not self.large:
            return np.zeros(shape, dtype)
        return scratch.zeros(shape, dtype, folder=scratch.folder())

    def column(self, values: ByRow, dtype: npt.DTypeLike) -> Array:
        """Return the values of all spans as one array."""
        column = self.allocate(len(self), dtype)
        for span in self.spans():
            column[span] = values(span)
        return column

    def positions(self, chosen: ByRow) -> Array:
        """Return the positions of the chosen rows."""
        mask = self.column(chosen, bool)
        positions, start = self.allocate(int(np.count_nonzero(mask)), np.intp), 0
        for span in self.spans():
            in_span = np.flatnonzero(mask[span]) + span.start
            positions[start : start + len(in_span)] = in_span
            start += len(in_span)
        return positions

    def draws(self, key: np.uint64, units: Array | None) -> ByRow:
        """Return a random number in [0, 1) for each row, keyed by its unit or its global index."""
        first = self.shard.first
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
        columns = {name: values[positions] for name, values in self.columns.items()}
        return Rows(take_rows(self.x, positions), **columns, shard=UNSHARDED)

    def where(self, chosen: ByRow) -> "Rows":
        """Return the chosen rows, which stay with their workers."""
        positions, x = self.positions(chosen), self.x
        if not isinstance(x, RowView):
            return self.take(positions)
        # Any mode but "clip" would fill a buffer of the same size first.
        columns = {
            name: array.take(positions, out=self.allocate(len(positions), array.dtype), mode="clip")
            for name, array in self.columns.items()
        }
        shard = RowShard.among(self.workers, len(positions))
        return Rows(x.select(positions), **columns, shard=shard)

    def map_features(self, change: Callable[[Matrix, Array | slice], Matrix], width: int) -> "Rows":
        """Return the rows with `change(x, positions)`, dense and of `width`, for their features."""
        if not isinstance(x := self.x, RowView):
            return replace(self, x=change(x, slice(None)))
        return replace(self, x=RowView((len(self), width), lambda rows: change(x.take(rows), rows)))

    def sample(self, size: int) -> "Rows":
        """Return about `size` rows, always the same ones, with their queries whole.

        They are in memory, and every worker gets them all.
        """
        if self.total > size:
            draws = self.draws(key_for("sample"), self.queries)
            cutoff = self.cutoff(draws, size)
            local = self.take(self.positions(lambda span: draws(span) <= cutoff))
        else:
            local = self.take(np.arange(len(self))) if self.large else self
        return join(self.workers.gather(local))

    def with_features(self, indices: Sequence[int]) -> "Rows":
        """Return the rows with only these features."""
        return self.map_features(lambda x, _: to_dense(x)[:, list(indices)], len(indices))

    def amounts(self, rates: Array) -> Array:
        """Return labels or outputs, which are for one unit of any exposure, for the rows' own."""
        if self.exposures is None:
            return rates
        return (rates.T * self.exposures).T.astype(rates.dtype)

    def without_features(self) -> "Rows":
        return replace(self, x=np.empty((len(self), 0), np.float32))

    def worker_share(self) -> "Rows":
        """Return this worker's part of the rows, with its queries whole."""
        workers = current()
        if self.large or workers.size == 1:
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
    def columns(self) -> dict[str, Array]:
        """The arrays besides `x` that are present, by field name."""
        names = [field.name for field in fields(self) if field.name not in ("x", "shard")]
        return {name: values for name in names if (values := getattr(self, name)) is not None}


def join(parts: Sequence[Rows]) -> Rows:
    """Concatenate rows that are in memory."""
    if len(parts) == 1:
        return parts[0]
    names = parts[0].columns
    columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
    return Rows(concatenate([part.x for part in parts]), **columns, shard=UNSHARDED)
