"""Compile kernels for an H100 with no driver, and print what came of each as JSON.

    python compiled.py LAUNCHES

All is as in a first launch, up to the point where the machine code would be loaded.
"""

import json
import os
import pickle
import re
import sys
from collections import namedtuple
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

os.environ["NUMBA_BOUNDSCHECK"] = "0"  # as users' kernels are compiled

import numba
from numba.cuda import codegen, dispatcher

from gradwood.trees.cuda.compiling import Kernel, from_cpu, specialise

CAPABILITY = (9, 0)


def find(origin):
    outer, *inner = (getattr(import_module(module), name) for module, name in origin)
    return specialise(outer, from_cpu(*inner)) if inner else outer


@cache
def tuple_class(names):
    return namedtuple("Arguments", names) if names else tuple


def numba_type(described):
    if isinstance(described, type):
        return numba.typeof(described(0))
    if isinstance(described[0], str):
        _, names, parts = described
        return numba.types.BaseTuple.from_types(list(map(numba_type, parts)), tuple_class(names))
    dtype, ndim, layout = described
    return numba.types.Array(numba.from_dtype(dtype), ndim, layout)


def report(origin, types):
    library = find(origin).compile(tuple(map(numba_type, types))).library
    ptx = library.get_asm_str()
    return {
        "name": "/".join(name for _, name in origin),
        "target": re.search(r"\.target (\w+)", ptx)[1],
        "instructions": sorted(set(re.findall(r"^\s+(?:@\S+ )?([a-z][\w.]+)", ptx, re.M))),
        "shared_bytes": sum(map(int, re.findall(r"\.shared .* \.b8 \S+\[(\d+)\]", ptx))),
        "machine_code": len(library.get_cubin().code),
    }


if __name__ == "__main__":
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=CAPABILITY)
    dispatcher._Kernel.bind = lambda self: None
    codegen.CUDACodeLibrary._ensure_cc = lambda self, cc: CAPABILITY
    launches = pickle.loads(Path(sys.argv[1]).read_bytes())
    reports = [report(*launch) for launch in launches]
    modules = [module for name, module in sys.modules.items() if name.startswith("gradwood")]
    kernels = {each for m in modules for each in vars(m).values() if isinstance(each, Kernel)}
    left_out = [each.function.__name__ for each in kernels if not each.dispatcher.overloads]
    print(json.dumps({"kernels": reports, "left_out": left_out}))
