import subprocess
import sys
from operator import attrgetter

import numba
import numpy as np
import pytest
from numba.core import caching, codegen, compiler, registry

from gradwood.runtime.kernels import jit, numba_internals


@jit.kernel
def scale(records):
    for record in records:
        record.total = record.count * 0.5 if record.valid else 0.0


def test_records_come_from_a_class_and_kernels_join_the_registry():
    class DistinctSketch:
        count: int
        valid: bool
        total: float
        names: tuple[str, ...]

    name = f"{scale.__module__}.scale"
    assert jit.registry()[name] == []
    records = np.array([(3, True, -1), (4, False, -1)], jit.record_dtype(DistinctSketch))
    scale(records)
    assert records["total"].tolist() == [1.5, 0]
    assert jit.registry()[name] == [(numba.typeof(records),)]


@pytest.mark.parametrize(
    ("base", "names"),
    [
        (caching.CacheImpl, "_locator_classes"),
        (caching.InTreeCacheLocator, "from_function"),
        (caching.FunctionCache, "_impl_class _index_key save_overload"),
        (caching.IndexDataCacheFile, "load save _dump _load_data _load_index"),
        (caching.IndexDataCacheFile, "_data_name _data_path _save_data _save_index"),
        (codegen.JITCodeLibrary, "_optimize_functions _optimize_final_module"),
        (codegen.JITCodeLibrary, "_finalize_final_module add_ir_module"),
        (codegen.JITCPUCodegen, "_module_pass_manager"),
        (compiler.Compiler, "compile_extra"),
        (registry.CPUDispatcher, "add_overload"),
    ],
)
def test_numba_has_the_private_methods_that_are_overridden(base, names):
    """An override of a method that Numba has renamed would silently do nothing."""
    assert [name for name in names.split() if not hasattr(base, name)] == []


def test_numba_has_the_private_attributes_that_are_replaced():
    plain = numba.njit(cache=True)(scale.py_func)
    read = attrgetter("_cache_file", "_cache_path", "_py_func", "_impl.filename_base")
    assert all(read(plain._cache))
    assert isinstance(scale._cache._cache_file, numba_internals._KeyedFiles)


CALLER = """
from gradwood.runtime.kernels.jit import kernel
import gradwood_shared as shared

@kernel
def read(pair): return pair.first + shared.OFFSET

print(read(shared.Pair(first=1, second=2)))
"""


def test_the_cache_follows_a_module_s_constants_and_a_tuple_s_fields(tmp_path):
    (tmp_path / "caller.py").write_text(CALLER)
    for fields, offset in ("first second", 10), ("second first", 10), ("second first", 200):
        shared = f"import collections\nPair = collections.namedtuple('Pair', {fields!r})\n"
        (tmp_path / "gradwood_shared.py").write_text(f"{shared}OFFSET = {offset}\n")
        command = [sys.executable, "-B", "-c", "import caller"]
        assert int(subprocess.check_output(command, cwd=tmp_path)) == 1 + offset
