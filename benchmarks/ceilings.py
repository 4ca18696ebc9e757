"""What training runs up against: memory, and one memory update per cell.

Memory is measured in a fresh process, which runs this file.
"""

import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import jobs
import numpy as np
from boosters import LIBRARIES


def in_fresh_process(function, *arguments):
    command = [sys.executable, __file__, function.__name__, json.dumps(arguments)]
    return json.loads(subprocess.check_output(command))


def warm_up(threads, names=("gradwood", "XGBoost")):
    """Import each library and compile or load its kernels, which no timing includes."""
    for name in names:
        LIBRARIES[name](replace(jobs.synthetic(120_000, 5, threads), rounds=2))()


def peak_megabytes(library, threads):
    """Return how far training on `tall` raises resident memory. Linux only."""

    def status(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

    warm_up(threads, [library])
    job = replace(jobs.shape("tall", threads), rounds=20)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = status("VmRSS")
    LIBRARIES[library](job)
    return status("VmHWM") - before


def nanoseconds_per_cell():
    """Time, on one thread, a bare loop of updates and the whole of a one-split tree on `tall`."""
    from gradwood.runtime.counter_rng import key_for
    from gradwood.runtime.kernels.jit import kernel
    from gradwood.trees.binning.binned_matrix import BinnedMatrix, find_cuts
    from gradwood.trees.grow.grower import Grower
    from gradwood.trees.grow.settings import GrowthSettings

    @kernel
    def bare_updates(words, sums, repeats):
        for _ in range(repeats):
            for word in words:
                for j in range(8):
                    sums[np.uint64(264 * j) + (word >> np.uint64(8 * j) & np.uint64(255))] += 3

    x = jobs.shape("tall", 1).x
    grower = Grower(BinnedMatrix(x, find_cuts(x, 256, np.zeros(x.shape[1], bool))), 1)
    grower.gradients[:] = np.random.default_rng(0).random(grower.gradients.shape)
    words, sums = (
        np.random.default_rng(0).integers(2**64, size=512, dtype="u8"),
        np.zeros(2112, int),
    )
    stump = GrowthSettings(max_depth=1)
    runs = (
        lambda: bare_updates(words, sums, x.size // 4096),
        lambda: grower.grow_round(stump, [[key_for(0)]], add_to_margin=False),
    )
    seconds = np.empty((30, 2))
    for turn, index in np.ndindex(seconds.shape):
        start = time.perf_counter()
        runs[index]()
        seconds[turn, index] = time.perf_counter() - start
    return np.median(seconds, axis=0) / x.size * 1e9


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
