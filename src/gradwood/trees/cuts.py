"""Choose the edges of each feature's bins."""

from typing import NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array, read_only
from gradwood.runtime.jit import kernel
from gradwood.runtime.keyed import key_for, uniforms
from gradwood.runtime.threads import run_over_range
from gradwood.trees.matrix import Matrix, SparseRows, flat_cells

BYTE_BINS = 256
_NO_LIMIT = 2**62  # on the bins of a categorical feature
_SAMPLE_ROWS = 100_000
_CHUNK_CELLS = 1 << 20  # sorted at once by one thread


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
    x: Matrix, max_bin: int, categorical: Array, weights: Array | None = None, threads: int = 1
) -> Cuts:
    """Give each distinct value a bin if they fit, and otherwise cut at weighted quantiles."""
    rows, limits = plan_cuts(x.shape[0], max_bin, categorical)
    if isinstance(x, SparseRows):
        parts = [_cut_sparse(x, limits, weights)]
    else:
        parts = _cut_dense(x, rows, limits, weights, threads)
    edges = np.concatenate([np.empty(0, np.float32), *(edges for edges, _ in parts)])
    starts = np.cumsum(np.concatenate([[0], *(counts for _, counts in parts)]), dtype=np.int64)
    return Cuts(edges, starts, np.array(categorical, bool))


def plan_cuts(n_rows: int, max_bin: int, categorical: Array) -> tuple[Array, Array]:
    """Return the rows that a dense matrix's quantiles come from, and each feature's most bins."""
    # At the usual 256, one bin is given up to missing values so that a cell still fits a byte.
    most = BYTE_BINS - 1 if max_bin == BYTE_BINS else max_bin
    limits = np.where(categorical, _NO_LIMIT, most).astype(np.int64)
    return _sample_rows(n_rows, max(_SAMPLE_ROWS, 64 * most)), limits


def _cut_sparse(x: SparseRows, limits: Array, weights: Array | None) -> tuple[Array, Array]:
    keys = (x.columns.astype(np.int64) << 32) + _sortable(x.values)  # one sort for all columns
    if weights is None:
        keys.sort()
    else:
        order = np.argsort(keys, kind="stable")
        keys, weights = keys[order], np.repeat(weights, np.diff(x.starts))[order]
    values = _flip_negatives(keys.astype(np.int32)).view(np.float32)
    bounds = np.searchsorted(keys, (np.arange(x.shape[1] + 1) << 32) - 2**31)
    return _cut_sorted(values, weights, bounds, limits)


def _cut_dense(
    x: Array, rows: Array, limits: Array, weights: Array | None, threads: int
) -> list[tuple[Array, Array]]:
    n_rows, n_features = x.shape
    sampled = len(rows) < n_rows
    ranges = _column_ranges(x, threads) if sampled else None
    sample_weights = None if weights is None else weights[rows]
    cells, row_step, column_step = flat_cells(x)
    width = max(1, _CHUNK_CELLS // max(len(rows), 1))

    def cut_chunk(first: int, last: int) -> list[tuple[Array, Array]]:
        columns = np.empty((last - first, len(rows)), np.float32)
        _gather_columns(cells, row_step, column_step, rows, first, columns)
        sorted_weights = None
        if sample_weights is not None:
            sorted_weights = sample_weights[_stable_order(columns)].reshape(-1)
        columns.sort()
        bounds = np.arange(last - first + 1) * len(rows)
        edges, counts = _cut_sorted(columns.reshape(-1), sorted_weights, bounds, limits[first:last])
        if ranges is None:
            return [(edges, counts)]
        each = np.split(edges, np.cumsum(counts)[:-1])
        whole = [
            complete_edges(each[j - first], columns[j - first], x[:, j], limits[j], ranges[:, j])
            for j in range(first, last)
        ]
        return [(edges, np.array([len(edges)])) for edges in whole]

    def cut_span(start: int, stop: int) -> list[tuple[Array, Array]]:
        firsts = range(start, stop, width)
        return [part for first in firsts for part in cut_chunk(first, min(first + width, stop))]

    grain = max(1, 50_000 // max(len(rows), 1))
    return [part for span in run_over_range(cut_span, n_features, threads, grain) for part in span]


def _sample_rows(n_rows: int, size: int) -> Array:
    """Take a row from each of `size` equal stretches, at random so that no period can alias."""
    if n_rows <= size:
        return np.arange(n_rows)
    stretches = np.arange(size)
    bounds = np.arange(size + 1) * n_rows // size
    return bounds[:-1] + (uniforms(key_for("cuts"), stretches) * np.diff(bounds)).astype(np.int64)


def _sortable(values: Array) -> Array:
    """Return int32s that sort as these float32s do, with NaN last."""
    return _flip_negatives(np.where(np.isnan(values), 2**31 - 1, values.view(np.int32)))


def _flip_negatives(bits: Array) -> Array:
    return bits ^ ((bits >> 31) & (2**31 - 1))


def _stable_order(columns: Array) -> Array:
    """A stable argsort of each row with NaN last, by way of NumPy's much faster plain sort."""
    keys = _sortable(columns).astype(np.int64) << 32
    return np.sort(keys + np.arange(columns.shape[1])) & 0xFFFFFFFF


def _column_ranges(x: Array, threads: int) -> Array:
    """Return each column's least and greatest value, as (2, n_features)."""
    if x.flags.f_contiguous:
        return np.array([np.fmin.reduce(x), np.fmax.reduce(x)])

    def scan(start: int, stop: int) -> Array:
        # NumPy is slow over short rows, so a thousand at a time are read as one long row.
        whole = start + (stop - start) // 1024 * 1024
        long_rows = x[start:whole].reshape(-1, 1024 * x.shape[1])
        ends = [end.reduce(long_rows).reshape(1024, -1) for end in (np.fmin, np.fmax)]
        return np.concatenate([*ends, x[whole:stop]])

    candidates = np.concatenate(run_over_range(scan, len(x), threads, 16_384))
    return np.array([np.fmin.reduce(candidates), np.fmax.reduce(candidates)])


def may_all_fit(sample: Array, limit: int) -> bool:
    """Return whether a sorted sample has few enough values for each to get a bin."""
    return bool(np.count_nonzero(sample[1:] > sample[:-1]) < limit)


def complete_edges(edges: Array, sample: Array, column: Array, limit: int, span: Array) -> Array:
    """Mend the edges from a sorted sample so that they serve the whole column."""
    if may_all_fit(sample, limit):
        distinct = np.unique(column)  # the sample may have missed a rare value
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
    _choose_edges(
        read_only(values, np.float32),
        read_only(() if weights is None else weights, np.float32),
        bounds.astype(np.int64),
        limits.astype(np.int64),
        np.empty(longest, np.float32),
        np.empty(longest),
        edges,
        counts,
    )
    edges = edges[: counts.sum()]
    top = np.cumsum(counts) - 1
    with np.errstate(over="ignore"):
        edges[top] += np.abs(edges[top]) + np.float32(1e-5)
    return edges, counts


@kernel
def _gather_columns(
    cells: Array, row_step: int, column_step: int, rows: Array, first: int, out: Array
) -> None:
    for start in range(0, len(rows), 128):  # rows stay in the cache while their columns are read
        stop = start + 128 if start + 128 < len(rows) else len(rows)
        for j in range(len(out)):
            for i in range(np.uint64(start), np.uint64(stop)):
                out[j, i] = cells[np.uint64(rows[i] * row_step + (first + j) * column_step)]


@kernel
def _choose_edges(
    values: Array,
    weights: Array,
    bounds: Array,
    limits: Array,
    distinct: Array,
    mass: Array,
    edges: Array,
    counts: Array,
) -> None:
    """Write the lowest value of each bin, then the greatest value, for each sorted column."""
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
        # A value heavier than a bin counts as one bin, so that the others share the rest.
        for _ in range(4 if size > limits[j] else 0):
            share, total = total / limits[j], 0.0
            for i in range(size):
                mass[i] = mass[i] if mass[i] < share else share
                total += mass[i]
        first, below = at, 0.0
        for i in range(size):
            used = at - first
            due = (below + mass[i] / 2) * limits[j] > used * total
            if used == 0 or size <= limits[j] or (due and used < limits[j]):
                edges[at] = distinct[i]
                at += 1
            below += mass[i]
        edges[at] = greatest
        at += 1
        counts[j] = at - first
