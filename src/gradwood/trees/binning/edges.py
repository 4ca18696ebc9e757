"""Choose the edges of each feature's bins."""

from typing import NamedTuple

import numpy as np

from gradwood.matrix.batches import Batches
from gradwood.matrix.dense import flat_cells
from gradwood.matrix.forms import AnyMatrix, is_sparse
from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.counter_rng import key_for, uniforms
from gradwood.runtime.kernels.jit import inline, kernel
from gradwood.runtime.threads import run_over_range, stop_if_abandoned
from gradwood.runtime.workers import current
from gradwood.trees.binning import sample as sampling

BYTE_BINS = 256
_NO_LIMIT = 2**62  # on the bins of a categorical feature
_SAMPLE_ROWS = 100_000
_CHUNK_CELLS = 1 << 20  # sorted at once by one thread
_NARROWINGS = 8  # at most: narrowing the gaps to a bin's width makes the bins narrower in turn


class Cuts(NamedTuple):
    """Feature j has the edges e = edges[starts[j] : starts[j + 1]], and as many bins.

    Bin 0 is for missing values, and bin b holds e[b - 1] <= x < e[b]. Each category has a bin of
    its own, so e[b - 1] is its code. A feature with no values has one edge, which means nothing.
    """

    edges: Array
    starts: Array
    categorical: Array

    def thresholds(self, feature: int) -> Array:
        """Return the upper edge of each of a feature's bins of values."""
        return self.edges[self.starts[feature] + 1 : self.starts[feature + 1]]


def find_cuts(
    x: AnyMatrix,
    max_bin: int,
    categorical: Array,
    weights: Array | None = None,
    threads: int = 1,
    sampler: type[sampling.DenseSample] = sampling.DenseSample,
) -> Cuts:
    """Give each distinct value a bin if they fit, or else the frequent ones, and cut at quantiles.

    `x` is this worker's rows, and every worker gets the cuts of all the rows. They must all have
    the same columns, and all be dense or all be sparse.
    """
    first, total = current().place(x.shape[0])
    rows, limits = plan_cuts(total, max_bin, categorical)
    if is_sparse(x):
        entries = sampling.sample_sparse(x, weights, first, len(rows), max_bin, limits)
        edges, counts = _cut_sparse(entries, limits)
    else:
        sampler = sampling.BatchedSample if isinstance(x, Batches) else sampler
        sample = sampler(x, rows, first, total, limits, threads)
        edges, counts = _cut_dense(sample, limits, weights, threads)
    starts = np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
    return Cuts(edges, starts, np.array(categorical, bool))


def plan_cuts(n_rows: int, max_bin: int, categorical: Array) -> tuple[Array, Array]:
    """Return the rows that quantiles come from, and the limit on each feature's bins."""
    # At the usual 256, one bin is given up to missing values so that a cell still fits a byte.
    value_bins = BYTE_BINS - 1 if max_bin == BYTE_BINS else max_bin
    limits = np.where(categorical, _NO_LIMIT, value_bins).astype(np.int64)
    return _sample_rows(n_rows, max(_SAMPLE_ROWS, 64 * value_bins)), limits


def _cut_sparse(sample: sampling.SparseSample, limits: Array) -> tuple[Array, Array]:
    values, bounds = sampling.split_keys(sample.entries, len(limits))
    edges, counts = _cut_sorted(values, sample.weights, bounds, limits)
    if not len(sample.extremes):
        return edges, counts
    values, bounds = sampling.split_keys(sample.extremes, len(limits))
    each = np.split(edges, np.cumsum(counts)[:-1])
    for j in np.flatnonzero(np.diff(bounds)):
        extremes = values[bounds[j] : bounds[j + 1]]
        each[j] = _refine(each[j], extremes, limits[j], extremes[[0, -1]])
    return _joined(each)


def _cut_dense(
    sample: sampling.DenseSample, limits: Array, weights: Array | None, threads: int
) -> tuple[Array, Array]:
    weights = sample.weights(weights)
    parts = [(np.empty(0, np.float32), np.empty(0, np.int64), np.empty(0, bool))]
    done = 0
    for x, rows in sample.by_columns():
        parts += _cut_sample(x, rows, limits[done:], weights, sample.partial, threads)
        done += x.shape[1]
    edges, counts, may_fit = map(np.concatenate, zip(*parts, strict=True))
    if not sample.partial or not len(limits):
        return edges, counts
    may_be_few, ranges = np.flatnonzero(may_fit).tolist(), sample.ranges()
    max_bins = np.where(counts == 1, _NO_LIMIT, limits)[may_be_few].tolist()
    values = dict(zip(may_be_few, sample.distinct(may_be_few, max_bins), strict=True))
    each = enumerate(np.split(edges, np.cumsum(counts)[:-1]))
    return _joined([_refine(old, values.get(j), limits[j], ranges[:, j]) for j, old in each])


def _cut_sample(
    x: Array, rows: Array, limits: Array, weights: Array | None, partial: bool, threads: int
) -> list[tuple[Array, Array, Array]]:
    """Return x[rows]'s edges, their counts, and if `partial`, which columns' values may fit."""
    cells = flat_cells(x)
    width = max(1, _CHUNK_CELLS // max(len(rows), 1))

    def cut_chunk(first: int, last: int) -> tuple[Array, Array, Array]:
        stop_if_abandoned()
        columns, max_bins = np.empty((last - first, len(rows)), np.float32), limits[first:last]
        _gather_columns(cells, rows, first, columns)
        sorted_weights = None if weights is None else weights[_stable_order(columns)].reshape(-1)
        columns.sort()
        bounds = np.arange(last - first + 1) * len(rows)
        rises = [np.count_nonzero(column[1:] > column[:-1]) for column in columns if partial]
        may_fit = np.array(rises, np.int64) < max_bins[: len(rises)]
        return *_cut_sorted(columns.reshape(-1), sorted_weights, bounds, max_bins), may_fit

    def cut_span(start: int, stop: int) -> list[tuple[Array, Array, Array]]:
        return [cut_chunk(first, min(first + width, stop)) for first in range(start, stop, width)]

    grain = max(1, 50_000 // max(len(rows), 1))
    return [part for span in run_over_range(cut_span, x.shape[1], threads, grain) for part in span]


def _joined(each: list[Array]) -> tuple[Array, Array]:
    return np.concatenate(each), np.array(list(map(len, each)))


def _sample_rows(n_rows: int, size: int) -> Array:
    """Take a row from each of `size` equal strata, at random so that no period can alias."""
    if n_rows <= size:
        return np.arange(n_rows)
    strata = np.arange(size)
    bounds = np.arange(size + 1) * n_rows // size
    return bounds[:-1] + (uniforms(key_for("cuts"), strata) * np.diff(bounds)).astype(np.int64)


def _stable_order(columns: Array) -> Array:
    """A stable argsort of each row with NaN last, by way of NumPy's much faster plain sort."""
    keys = sampling.sortable(columns).astype(np.int64) << 32
    return np.sort(keys + np.arange(columns.shape[1])) & 0xFFFFFFFF


def _refine(edges: Array, values: Array | None, limit: int, span: Array) -> Array:
    """Correct a sample's edges with the full column's `values`, if known, and its (min, max)."""
    if values is not None:
        distinct = np.unique(values)  # the sample may have missed a rare value
        present = np.count_nonzero(~np.isnan(distinct))
        if present <= limit or len(edges) == 1:
            return _cut_sorted(distinct, None, np.array([0, len(distinct)]), np.array([limit]))[0]
    ends = _cut_sorted(span, None, np.array([0, 2]), np.array([2]))[0]
    return np.concatenate([ends[:1], edges[1:-1], ends[-1:]])


def _cut_sorted(
    values: Array, weights: Array | None, bounds: Array, limits: Array
) -> tuple[Array, Array]:
    """Return the joined edges of sorted columns, and how many each has."""
    sizes = np.diff(bounds)
    edges = np.empty(np.minimum(sizes, limits).sum() + len(sizes), np.float32)
    counts, longest = np.empty(len(sizes), np.int64), sizes.max(initial=0)
    weights = read_only(() if weights is None else weights, np.float32)
    columns = read_only(values, np.float32), weights, bounds.astype(np.int64)
    buffers = np.empty(longest, np.float32), np.empty(longest)
    _choose_edges(columns, limits.astype(np.int64), buffers, edges, counts)
    edges = edges[: counts.sum()]
    top = np.cumsum(counts) - 1
    with np.errstate(over="ignore"):
        edges[top] += np.abs(edges[top]) + np.float32(1e-5)
    return edges, counts


@kernel
def _gather_columns(x: tuple[Array, int, int], rows: Array, first: int, out: Array) -> None:
    """Set out[j, i] to cell (rows[i], first + j) of `flat_cells`."""
    cells, row_step, column_step = x
    for start in range(0, len(rows), 128):  # rows stay in the cache while their columns are read
        stop = start + 128 if start + 128 < len(rows) else len(rows)
        for j in range(len(out)):
            for i in range(np.uint64(start), np.uint64(stop)):
                out[j, i] = cells[np.uint64(rows[i] * row_step + (first + j) * column_step)]


@kernel
def _choose_edges(
    columns: tuple[Array, ...], limits: Array, buffers: tuple[Array, ...], out: Array, counts: Array
) -> None:
    """Write the lowest value of each bin, then the greatest value, for each sorted column.

    Column j is values[bounds[j] : bounds[j + 1]], with NaN last. Empty `weights` count as 1.
    """
    (values, weights, bounds), (distinct, mass) = columns, buffers
    at = 0
    for j in range(len(counts)):
        size, total, greatest, last = 0, 0.0, np.float32(0), np.float32(np.nan)
        for i in range(bounds[j], bounds[j + 1]):
            value = values[i]
            if value != value:
                break
            greatest, weight = value, float(weights[i]) if len(weights) else 1.0
            # A number gets no edge from rows that weigh nothing, just as if they were dropped.
            counted = weight > 0 or limits[j] == _NO_LIMIT
            if size == 0 or (counted and value != last and last == last):
                distinct[size], mass[size] = value + np.float32(0), 0.0  # -0 becomes 0
                size += 1
            last = value if counted else last
            mass[size - 1] += weight
            total += weight
        if size > limits[j]:
            total = _space_values(mass[:size], total, limits[j])
        first, position = at, 0.0
        for i in range(size):
            used, position = at - first, position + mass[i]
            due = position * limits[j] > used * total
            if used == 0 or size <= limits[j] or (due and used < limits[j]):
                out[at] = distinct[i]
                at += 1
        out[at] = greatest
        at += 1
        counts[j] = at - first


@inline
def _space_values(mass: Array, total: float, n_bins: int) -> float:
    """Replace each value's weight with its distance from the one before, and return the length.

    Neighbours are half of each one's weight apart, so evenly spaced edges fall at quantiles. A gap
    takes only one edge, so none is left wider than a bin. A frequent value thus gets an edge on
    both sides, where trees can tell it from the rare values beside it, and those share the rest.
    """
    end = 0.0
    for i in range(len(mass)):
        mass[i], end = end + mass[i] / 2, mass[i] / 2
    for _ in range(_NARROWINGS):
        width, before = total / n_bins, total
        mass[0], end = min(mass[0], width / 2), min(end, width / 2)  # the ends need no edge
        total = end
        for i in range(len(mass)):
            mass[i] = mass[i] if mass[i] < width else width
            total += mass[i]
        if before - total < width:
            break
    return total
