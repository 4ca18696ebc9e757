"""Run device_cases.py under the simulator, and save the argument types of every launch.

python simulated.py LAUNCHES [PYTEST OPTIONS]
"""

import os
import pickle
import sys
import time
from pathlib import Path

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")

import numpy as np
import pytest
from numba.cuda.simulator.kernel import BlockThread

from gradwood.trees.cuda.compiling import Kernel

launches = {}
launch, is_alive = Kernel.launch, BlockThread.is_alive


def describe(argument):
    if isinstance(argument, tuple):
        names = getattr(argument, "_fields", None)
        return "tuple", names, tuple(map(describe, argument))
    array = getattr(argument, "_ary", None)
    assert not isinstance(argument, np.ndarray), "a host array would be copied for every launch"
    if array is None:
        return type(argument)
    return array.dtype, array.ndim, "C" if array.flags.c_contiguous else "F"


def recording_launch(self, blocks, threads, *arguments):
    launches[self.function, tuple(map(describe, arguments))] = None
    launch(self, blocks, threads, *arguments)


def origin(function):
    """Name a kernel, and then each function that stands for a `formula` inside it."""
    while function.__name__ != "formula":
        yield function.__module__, function.__name__
        if "formula" not in function.__code__.co_names:
            break
        function = function.__globals__["formula"]


def yielding_is_alive(self):
    """The simulator polls its threads without pause, and so starves them."""
    time.sleep(1e-5)
    return is_alive(self)


if __name__ == "__main__":
    Kernel.launch, BlockThread.is_alive = recording_launch, yielding_is_alive
    cases = Path(__file__).with_name("device_cases.py")
    # Hashes and low words overflow on purpose, which NumPy's scalars warn of.
    status = pytest.main(["-q", "-Wignore::RuntimeWarning", str(cases), *sys.argv[2:]])
    found = [(tuple(origin(function)), types) for function, types in launches]
    Path(sys.argv[1]).write_bytes(pickle.dumps(found))
    sys.exit(status)
