import math
import subprocess
import sys
from typing import NamedTuple

import numba
import numpy as np
import pytest
from numba.core import codegen, compiler, registry

from gradwood.runtime.arrays import read_only
from gradwood.runtime.kernels import jit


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
    assert len(jit.registry()[name]) == 1


@jit.kernel
def total(values):
    result = 0.0
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            result += values[i, j] * (i + 2 * j + 1)
    return result


def test_each_layout_and_dtype_gets_code_of_its_own():
    grid = np.arange(24.0).reshape(4, 6)
    arrays = [grid, grid.T, grid[::-2, 1::2], grid.astype(np.float32), grid.astype(np.int64)]
    for values in arrays * 2:
        i, j = np.indices(values.shape)
        assert total(values) == (values * (i + 2 * j + 1)).sum()
    assert len(total.signatures) == len(arrays)


def test_code_that_only_reads_takes_any_array_and_code_that_writes_no_read_only_one():
    @jit.kernel
    def copy_first(source, out):
        out[0] = source[0]

    out, fixed = np.zeros(1), read_only(np.full(1, 7.0), np.float64)
    copy_first(fixed, out)
    copy_first(out + 1, out)
    assert (out[0], len(copy_first.signatures)) == (8, 1)
    with pytest.raises(numba.TypingError, match="readonly"):
        copy_first(out, fixed)


class Span(NamedTuple):
    start: int
    stop: int


class Backward(NamedTuple):
    stop: int
    start: int


@jit.kernel
def echo(span, flag, key, ratio):
    if span.start > span.stop:
        raise ValueError("backward")
    return span.stop - span.start, (not flag, key, ratio)


def test_numbers_and_tuples_pass_both_ways_and_errors_are_raised():
    rest = True, np.uint64(2**64 - 1), np.float32(0.5)
    assert echo(Span(-(2**62), 0), *rest) == (2**62, (False, 2**64 - 1, 0.5))
    assert echo(Span(np.int32(1), np.int64(4)), *rest)[0] == 3
    assert len(echo.signatures) == 1
    assert echo(Backward(9, 2), *rest)[0] == 7
    with pytest.raises(ValueError, match="backward"):
        echo(Span(1, 0), *rest)
    with pytest.raises(OverflowError):
        echo(Span(0, 2**63), *rest)
    with pytest.raises(TypeError, match="not str"):
        echo(Span(0, 1), "yes", *rest[1:])


def test_calls_keep_no_references():
    values = np.ones((2, 2))
    total(values)
    before = sys.getrefcount(values), sys.getrefcount(values.dtype), sys.getallocatedblocks()
    for _ in range(10_000):
        total(values)
    after = sys.getrefcount(values), sys.getrefcount(values.dtype), sys.getallocatedblocks()
    assert after[:2] == before[:2] and after[2] < before[2] + 1000


STRIDED = np.zeros(4)[::2]  # which Numba reads in place, as it does a large array


def test_code_that_could_not_run_in_another_process_is_refused():
    with pytest.raises(TypeError, match="holds an address in this process"):
        jit.kernel(lambda at: STRIDED[at])(0)
    with pytest.raises(TypeError, match="calls numba_gamma"):
        jit.kernel(lambda x: math.gamma(x))(2.0)


@pytest.mark.parametrize(
    ("base", "names"),
    [
        (codegen.JITCodeLibrary, "_optimize_functions _optimize_final_module"),
        (codegen.JITCodeLibrary, "_finalize_final_module add_ir_module"),
        (compiler.Compiler, "compile_extra"),
        (registry.CPUDispatcher, "add_overload"),
    ],
)
def test_numba_has_the_private_methods_that_are_overridden(base, names):
    """An override of a method that Numba has renamed would silently do nothing."""
    assert [name for name in names.split() if not hasattr(base, name)] == []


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
