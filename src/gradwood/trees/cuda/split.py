"""The SEARCH phase: the CPU's own search, with a thread for each feature of each node."""

import numpy as np
from numba import cuda

from gradwood.runtime.arrays import Array, S
from gradwood.trees.cuda.compiling import THREADS, Kernel, from_cpu
from gradwood.trees.cuda.internals import SIMULATED
from gradwood.trees.cuda.memory import DeviceArray, DeviceArrays, Transfer, empty, upload
from gradwood.trees.grow.phases.split import SplitContext, copy_best, search_feature
from gradwood.trees.grow.phases.state import NONE, SplitBuffers, Splits, Workspace

_search_feature, _copy_best = from_cpu(search_feature), from_cpu(copy_best)

_SCRATCH_BYTES = 256 << 20
_MAX_LANES = 2 if SIMULATED else 1024  # threads for one node
_THREADS = min(8, THREADS)  # each takes its own branches, so a full warp would mostly wait


class DeviceSearch:
    """Finds the best split of each node in a workspace's batch."""

    def __init__(self, w: Workspace, features: DeviceArray, histograms: DeviceArray) -> None:
        self._w, self._tables = w, (features, upload(w.criteria.monotone), histograms)
        size, (width, _, candidates) = len(w.batch.nodes), w.split_buffers.left_sums.shape[1:]
        self._request = Transfer(**self._describe(np.zeros(size, np.int64)))
        self._best = Transfer(**w.batch.candidates._asdict())
        self._max_lanes = min(len(features), _MAX_LANES)
        fitting = _SCRATCH_BYTES // (8 * candidates * (2 * width + 3))
        self._threads = threads = max(size, min(fitting, size * self._max_lanes))
        by_lane = (empty((threads, *like.shape[1:]), like.dtype) for like in w.batch.candidates)
        self._by_lane = Splits(*by_lane)
        self._buffers = SplitBuffers(
            empty((threads, width, 2, candidates), np.int64),
            *(empty((threads, candidates), dtype) for dtype in (np.int64, np.int64, np.float64)),
        )

    def _describe(self, numbers: Array) -> dict[str, Array]:
        """Return what the device must know of these nodes, which begin the batch."""
        w, nodes = self._w, self._w.nodes
        return {
            "params": w.criteria.params,
            "scales": w.rows.scales,
            "numbers": numbers,
            "slots": nodes.states["slot"][numbers],
            "to_beat": nodes.splits.records["score"][numbers],
            "sums": nodes.sums[numbers],
            "bounds": nodes.bounds[numbers],
            "allowed": w.batch.allowed[: len(numbers)],
        }

    def run(self, n_batch: int, key: int) -> None:
        """Leave each node's best split where a single task of the CPU's would."""
        for name, values in self._describe(self._w.batch.nodes[:n_batch]).items():
            getattr(self._request.host, name)[: len(values)] = values
        self._request.send()
        lanes = min(self._max_lanes, self._threads // n_batch)
        arguments = self._request.device, self._tables, self._by_lane, self._buffers
        _search.launch(-(-n_batch * lanes // _THREADS), _THREADS, n_batch, lanes, key, *arguments)
        _choose.over(n_batch, n_batch, lanes, self._by_lane, self._best.device)
        self._best.fetch()
        for fetched, candidates in zip(self._best.host, self._w.batch.candidates, strict=True):
            candidates[:n_batch] = fetched[:n_batch]


@Kernel
def _search(
    n_batch: int,
    lanes: int,
    key: int,
    request: DeviceArrays,
    tables: DeviceArrays,
    best: Splits,
    scratch: SplitBuffers,
) -> None:
    """Each of a node's lanes searches a run of its features."""
    thread = S(cuda.grid(1))
    if thread >= n_batch * lanes:
        return
    params, scales, numbers, slots, to_beat, sums, bounds, allowed = request
    (features, monotone, histograms), (left_sums, order, keys, scores) = tables, scratch
    at, lane, split = thread // lanes, thread % lanes, best.records[thread]
    histogram = histograms[slots[at]]
    node = SplitContext(histogram, sums[at], bounds[at], scales, params[0], numbers[at], key)
    buffers = SplitBuffers(left_sums[thread], order[thread], keys[thread], scores[thread])
    split.feature, split.score = NONE, to_beat[at]
    split.bin = split.default_left = split.set_size = split.gain = 0
    for j in range(len(features) * lane // lanes, len(features) * (lane + 1) // lanes):
        if allowed[at, j]:
            _search_feature(node, features[j], j, monotone[j], buffers, best, thread)


@Kernel
def _choose(n_batch: int, lanes: int, by_lane: Splits, best: Splits) -> None:
    for at in range(cuda.grid(1), n_batch, cuda.gridsize(1)):
        _copy_best(by_lane, at * lanes, (at + 1) * lanes, 1, best, at)
