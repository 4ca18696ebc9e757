"""The SEARCH phase: the CPU's own search, with a thread for each feature of each node."""

import numpy as np
from numba import cuda

from gradwood.runtime.arrays import Array
from gradwood.trees.cuda.compiling import THREADS, Kernel, from_cpu
from gradwood.trees.cuda.memory import DeviceArray, Parcel, empty, upload
from gradwood.trees.cuda.simulation import SIMULATED
from gradwood.trees.grow import split
from gradwood.trees.grow.state import NONE, RULES, SPLIT, Workspace

_Node, _search_feature = split._Node, from_cpu(split.search_feature)

_SCRATCH_BYTES = 256 << 20
_MAX_LANES = 2 if SIMULATED else 1024  # threads for one node
_THREADS = min(8, THREADS)  # each takes its own branches, so a full warp would mostly wait


class Search:
    """Finds the best split of each node in a workspace's batch."""

    def __init__(self, w: Workspace, features: DeviceArray, histograms: DeviceArray) -> None:
        self._w, self._features, self._histograms = w, features, histograms
        self._monotone = upload(w.constraints.monotone)
        places, (width, _, candidates) = len(w.batch.nodes), w.scratch.sides.shape[1:]
        set_size = w.batch.candidates.sets.shape[1]
        self._asked = Parcel(
            rules=((1,), RULES),
            scales=((width, 2), np.float64),
            numbers=((places,), np.int64),
            slots=((places,), np.int64),
            to_beat=((places,), np.float64),
            sums=((places, width, 2), np.int64),
            bounds=((places, width, 2), np.float64),
            allowed=((places, len(features)), np.uint8),
        )
        self._best = Parcel(
            records=((places,), SPLIT),
            left_sums=((places, width, 2), np.int64),
            sets=((places, set_size), np.int64),
        )
        self._most_lanes = min(len(features), _MAX_LANES)
        fitting = _SCRATCH_BYTES // (8 * candidates * (2 * width + 3))
        workers = self._workers = max(places, min(fitting, places * self._most_lanes))
        self._found = (
            empty((workers,), SPLIT),
            empty((workers, width, 2), np.int64),
            empty((workers, set_size), np.int64),
        )
        self._scratch = (
            empty((workers, width, 2, candidates), np.int64),
            empty((workers, 2, candidates), np.int64),
            empty((workers, candidates), np.float64),
        )

    def run(self, n_batch: int, key: int) -> None:
        """Leave each node's best split where a single task of the CPU's would."""
        w, asked = self._w, self._asked.host
        nodes = w.batch.nodes[:n_batch]
        asked.rules[:], asked.scales[:] = w.rules, w.rows.scales
        asked.numbers[:n_batch], asked.slots[:n_batch] = nodes, w.nodes.notes["slot"][nodes]
        asked.to_beat[:n_batch] = w.nodes.splits.records["score"][nodes]
        asked.sums[:n_batch], asked.bounds[:n_batch] = w.nodes.sums[nodes], w.nodes.bounds[nodes]
        asked.allowed[:n_batch] = w.batch.allowed[:n_batch]
        self._asked.send()

        lanes = min(self._most_lanes, self._workers // n_batch)
        tables = self._features, self._monotone, self._histograms
        arguments = *vars(self._asked.device).values(), *tables, *self._found, *self._scratch
        _search.launch(-(-n_batch * lanes // _THREADS), _THREADS, n_batch, lanes, key, *arguments)
        _choose.over(n_batch, n_batch, lanes, *self._found, *vars(self._best.device).values())
        self._best.fetch()
        for ours, theirs in zip(vars(self._best.host).values(), w.batch.candidates, strict=True):
            theirs[:n_batch] = ours[:n_batch]


@Kernel
def _search(
    n_batch: int,
    lanes: int,
    key: int,
    all_rules: Array,
    scales: Array,
    numbers: Array,
    slots: Array,
    to_beat: Array,
    sums: Array,
    bounds: Array,
    allowed: Array,
    features: Array,
    monotone: Array,
    all_histograms: Array,
    records: Array,
    left_sums: Array,
    sets: Array,
    all_sides: Array,
    orders_and_keys: Array,
    all_scores: Array,
) -> None:
    """Each of a node's lanes searches a run of its features."""
    worker = cuda.grid(1)
    if worker >= n_batch * lanes:
        return
    place, lane, rules, best = worker // lanes, worker % lanes, all_rules[0], records[worker]
    node, histograms = _Node(sums[place], bounds[place], scales), all_histograms[slots[place]]
    sides, scores = all_sides[worker], all_scores[worker]
    order, keys = orders_and_keys[worker, 0], orders_and_keys[worker, 1]
    best.feature, best.score = NONE, to_beat[place]
    best.bin = best.default_left = best.set_size = best.gain = 0
    for j in range(len(features) * lane // lanes, len(features) * (lane + 1) // lanes):
        if allowed[place, j]:
            _search_feature(
                histograms, features, j, monotone, node, numbers[place], key, rules,
                sides, order, keys, scores, best, left_sums[worker], sets[worker],
            )  # fmt: skip


@Kernel
def _choose(
    n_batch: int,
    lanes: int,
    records: Array,
    left_sums: Array,
    sets: Array,
    best_records: Array,
    best_left_sums: Array,
    best_sets: Array,
) -> None:
    """Of a node's lanes, the first with the highest score wins."""
    for place in range(cuda.grid(1), n_batch, cuda.gridsize(1)):
        winner, top = place * lanes, records[place * lanes].score
        for other in range(winner + 1, winner + lanes):
            if records[other].score > top:
                winner, top = other, records[other].score
        best_records[place] = records[winner]
        if records[winner].feature != NONE:
            for k in range(left_sums.shape[1]):
                for part in range(2):
                    best_left_sums[place, k, part] = left_sums[winner, k, part]
            for i in range(records[winner].set_size):
                best_sets[place, i] = sets[winner, i]
