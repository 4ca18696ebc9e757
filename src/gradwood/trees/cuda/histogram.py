"""The HISTOGRAM phase: all of a batch's histograms in one launch.

A block counts eight features of some of a node's rows in shared memory, and adds the result to
the node's histogram. Sums are integers, so the order of the atomic additions leaves no trace.
"""

import numpy as np
from numba import cuda

from gradwood.runtime.arrays import Array, S, U
from gradwood.trees.binning.binned_matrix import BinColumns
from gradwood.trees.binning.edges import BYTE_BINS
from gradwood.trees.cuda.bins import DeviceBins
from gradwood.trees.cuda.compiling import MAX_BLOCKS, THREADS, Kernel, device_function, from_cpu
from gradwood.trees.cuda.internals import SIMULATED
from gradwood.trees.cuda.memory import DeviceArray, DeviceArrays, Transfer, empty
from gradwood.trees.cuda.spans import SPAN, assign_blocks, block_range
from gradwood.trees.grow.phases import quantize
from gradwood.trees.grow.phases.state import NONE, Workspace

_quantize = from_cpu(quantize.quantize)

_TOTAL = 8 * BYTE_BINS  # the shared bin after the features'
_SHARED_BINS = _TOTAL + 1  # at 16 bytes each, within the 48 KB that every card gives a block
_MIN_ROWS = 32 if SIMULATED else 4096  # fewer would not repay emptying the shared bins
_LOW = 2**32 - 1
_BIAS = 2**31  # where a low word starts, so that a sum near zero doesn't keep borrowing


class DeviceHistograms:
    """The slots that a workspace's schedule refers to, as (n_slots, width, n_bins + 1, 2) int64."""

    def __init__(self, w: Workspace, bins: DeviceBins, gradients: DeviceArray) -> None:
        self._w, self._bins, self._gradients = w, bins, gradients
        n_slots, batch_size = len(w.batch.free_slots), len(w.batch.jobs)
        self.sums = empty((n_slots, *w.batch.histograms.shape[1:]), np.int64)
        self._by_slot = self.sums.reshape(n_slots, self.sums.size // n_slots)
        spans, slots = np.empty(batch_size, SPAN), np.empty((batch_size, 2), np.int64)
        self._jobs = Transfer(spans=spans, slots=slots, scales=w.rows.scales)
        self._root = Transfer(total=w.nodes.sums[0])

    def fill(self, order: DeviceArray, output: int, n_jobs: int) -> None:
        """Count each job's rows, and subtract to get its sibling's histogram."""
        w, bins, host, device = self._w, self._bins, self._jobs.host, self._jobs.device
        jobs, states = w.batch.jobs[:n_jobs], w.nodes.states
        built, derived = jobs["built"], jobs["derived"]
        tiles = bins.by_row.shape[1] * len(host.scales)
        block_rows = max(_MIN_ROWS, int(states["rows"][built].sum()) * tiles // MAX_BLOCKS)
        sides = states["depth"][built] & 1
        blocks = assign_blocks(host.spans, sides, w.rows.spans[0, built], block_rows)
        host.slots[:n_jobs, 0] = states["slot"][built]
        host.slots[:n_jobs, 1] = np.where(derived == NONE, NONE, states["slot"][derived])
        host.scales[:] = w.rows.scales
        self._jobs.send()

        n_sums = n_jobs * self._by_slot.shape[1]
        _clear.over(n_sums, device.slots, n_jobs, self._by_slot)
        rows = order, bins.by_row, bins.bin_ranges, self._gradients
        work = device, (n_jobs, block_rows, output), rows, bins.columns, self.sums
        _count.launch(blocks * tiles, THREADS, *work)
        if built[0]:
            _subtract.over(n_sums, device.slots, n_jobs, self._by_slot)
        else:
            slot = int(host.slots[0, 0])
            _copy_total.over(len(host.scales), self.sums, slot, self._root.device.total)
            self._root.fetch()
            w.batch.histograms[slot, :, -1] = self._root.host.total


@Kernel
def _clear(slots: Array, n_jobs: int, by_slot: Array) -> None:
    size = by_slot.shape[1]
    for index in range(cuda.grid(1), n_jobs * size, cuda.gridsize(1)):
        by_slot[slots[index // size, 0], index % size] = 0


@Kernel
def _subtract(slots: Array, n_jobs: int, by_slot: Array) -> None:
    size = by_slot.shape[1]
    for index in range(cuda.grid(1), n_jobs * size, cuda.gridsize(1)):
        job, at = index // size, index % size
        if slots[job, 1] != NONE:
            by_slot[slots[job, 1], at] -= by_slot[slots[job, 0], at]


@Kernel
def _copy_total(sums: Array, slot: int, total: Array) -> None:
    for k in range(cuda.grid(1), len(total), cuda.gridsize(1)):
        total[k, 0], total[k, 1] = sums[slot, k, -1, 0], sums[slot, k, -1, 1]


@Kernel
def _count(
    jobs: DeviceArrays, sizes: tuple[int, ...], data: DeviceArrays, columns: BinColumns, sums: Array
) -> None:
    """Neighbouring blocks take the words of the same rows, and so share what is cached of them."""
    (spans, slots, scales), (n_jobs, block_rows, output) = jobs, sizes
    (order, by_row, bin_ranges, gradients), (_, _, _, row_starts, entries) = data, columns
    shared = cuda.shared.array((4, _SHARED_BINS), np.uint32)
    thread, threads, block = S(cuda.threadIdx.x), S(cuda.blockDim.x), S(cuda.blockIdx.x)
    n_words, width = by_row.shape[1], len(scales)
    word, k = block % n_words, block // n_words % width
    job, begin, end = block_range(spans, n_jobs, block // (n_words * width), block_rows)
    rows, pairs, out = order[spans[job].side], gradients[output + k], sums[slots[job, 0], k]
    n_features = min(8, len(bin_ranges) - 8 * word)

    for byte in range(n_features):
        for b in range(thread, bin_ranges[8 * word + byte, 1], threads):
            _reset(shared, byte * BYTE_BINS + b)
    if thread == 0:
        _reset(shared, _TOTAL)
    cuda.syncthreads()

    g_scale, h_scale, g_total, h_total = scales[k, 0], scales[k, 1], S(0), S(0)
    for i in range(begin + thread, end, threads):
        row = S(rows[U(i)])
        joined = by_row[row, word]
        g, h = _quantize(pairs[row], g_scale, h_scale)
        g_total, h_total = g_total + g, h_total + h
        for byte in range(8):
            if byte < n_features:
                _add(shared, byte * BYTE_BINS + S(joined >> U(8 * byte) & U(255)), g, h)
        if word == 0 and len(row_starts):
            for entry in range(row_starts[row], row_starts[row + 1]):
                cuda.atomic.add(out, (S(entries[entry]), 0), g)
                cuda.atomic.add(out, (S(entries[entry]), 1), h)
    if word == 0:
        _add(shared, _TOTAL, g_total, h_total)
    cuda.syncthreads()

    for byte in range(n_features):
        for b in range(thread, bin_ranges[8 * word + byte, 1], threads):
            _flush(shared, byte * BYTE_BINS + b, out, bin_ranges[8 * word + byte, 0] + b)
    if thread == 0:
        _flush(shared, _TOTAL, out, len(out) - 1)


@device_function
def _reset(shared: Array, at: int) -> None:
    shared[0, at] = shared[2, at] = _BIAS
    shared[1, at] = shared[3, at] = 0


@device_function
def _add(shared: Array, at: int, g: int, h: int) -> None:
    """Shared memory adds only 32-bit words natively, so each sum is a low word and a high one.

    Whichever thread overflows the low word carries. Small values seldom touch the high word.
    """
    g_before = cuda.atomic.add(shared, (0, at), np.uint32(g & _LOW))
    h_before = cuda.atomic.add(shared, (2, at), np.uint32(h & _LOW))
    g_high, h_high = (S(g_before) + g) >> 32, (S(h_before) + h) >> 32
    if g_high:
        cuda.atomic.add(shared, (1, at), np.uint32(g_high & _LOW))
    if h_high:
        cuda.atomic.add(shared, (3, at), np.uint32(h_high & _LOW))


@device_function
def _flush(shared: Array, at: int, out: Array, target: int) -> None:
    for part in range(2):
        total = (S(np.int32(shared[2 * part + 1, at])) << 32) + S(shared[2 * part, at]) - _BIAS
        if total:
            cuda.atomic.add(out, (target, part), total)
