import io
import json
import math
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest

from gradwood import GradwoodError
from gradwood.debug import (
    Always,
    BreakpointError,
    ElemOp,
    Executor,
    IntermediateValue,
    Log,
    MagnitudeAbove,
    NodeIndex,
    NumpyExecutor,
    OnInf,
    OnNaN,
    OnOperation,
    ReduceOp,
    StepExecutor,
    TorchExecutor,
    first_divergence,
)

FORMULAS = {
    "RELU": lambda a: max(a, 0),
    "SIGMOID": lambda a: 0.5 + math.tanh(a / 2) / 2,
    "ONE_MINUS": lambda a: 1 - a,
    "ADD": float.__add__,
    "SUBTRACT": float.__sub__,
    "MULTIPLY": float.__mul__,
    "DIVIDE": float.__truediv__,
    "MIN": min,
    "MAX": max,
    "EQ": lambda a, b: math.isclose(a, b, rel_tol=0, abs_tol=1e-10),
    "LT": float.__lt__,
    "GT": float.__gt__,
    "LTE": float.__le__,
    "GTE": float.__ge__,
    "OR_MAX": max,
    "OR_PROB_SUM": lambda a, b: 1 - (1 - a) * (1 - b),
    "NAND": lambda a, b: 1 - a * b,
    "NOR": lambda a, b: min(1 - a, 1 - b),
    "XOR": lambda a, b: a * (1 - b) + b * (1 - a),
}


@pytest.fixture(params=["numpy", "torch"])
def executor(request):
    if request.param == "numpy":
        return NumpyExecutor()
    pytest.importorskip("torch")
    return TorchExecutor()


def run_three(stepper, last=0.0):
    """Finite, then Inf, then NaN if `last` is zero."""
    stepper.elem_op(ElemOp.RELU, np.array([1.0, -2.0]))
    huge = stepper.elem_op_binary(ElemOp.DIVIDE, np.array([1.0, 2.0]), np.array([0.0, 1.0]))
    stepper.elem_op_binary(ElemOp.MULTIPLY, huge, last)
    return stepper


@pytest.mark.parametrize("op", ElemOp)
def test_elementwise_operations_follow_their_formulas(executor, op):
    x, y = np.array([-800.0, 0.25, 1.0, 0.5, 3.0]), np.array([2.0, 0.75, 1.0, 0.5 + 1e-12, -1.0])
    if op.name in ("RELU", "SIGMOID", "ONE_MINUS"):
        result, expected = executor.elem_op(op, x), map(FORMULAS[op.name], x.tolist())
    else:
        result = executor.elem_op_binary(op, x, y)
        expected = map(FORMULAS[op.name], x.tolist(), y.tolist())
    assert np.asarray(result).dtype == np.float64
    np.testing.assert_allclose(result, [float(value) for value in expected], atol=1e-12)


@pytest.mark.parametrize("axes", [[], [1], [2, 0], [-1, 0, 1]])
@pytest.mark.parametrize("op", ReduceOp)
def test_reductions_drop_their_axes(executor, op, axes):
    x = np.random.default_rng(0).normal(size=(2, 3, 4))
    expected = getattr(x, op.name.lower()[:4])(tuple(axes))
    np.testing.assert_allclose(executor.reduce(op, x, axes), expected, strict=True)


def test_einsum_scalars_and_nan(executor):
    a, b = np.arange(6.0).reshape(2, 3), np.ones((3, 2))
    assert isinstance(executor, Executor)
    np.testing.assert_array_equal(executor.einsum("ij,jk->ik", [a, b]), a @ b)
    np.testing.assert_array_equal(executor.elem_op_binary(ElemOp.MAX, 2, a), a.clip(2))
    assert np.isnan(np.asarray(executor.elem_op(ElemOp.RELU, [math.nan]))).all()


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("elem_op", (ElemOp.ADD, [1.0]), "not a unary"),
        ("elem_op_binary", (ElemOp.RELU, [1.0], [1.0]), "not a binary"),
        ("elem_op_binary", (ElemOp.ADD, [1.0, 2.0], [[1.0, 2.0]]), "equal shapes"),
        ("reduce", (ReduceOp.SUM, [1.0], [1]), "distinct axes"),
        ("einsum", ("ij,jk->ik", [[1.0]]), "can't take"),
    ],
)
def test_an_operation_that_raises_still_takes_an_index(executor, method, arguments, message):
    stepper = StepExecutor(executor, Always())
    with pytest.raises(GradwoodError, match=message):
        getattr(stepper, method)(*arguments)
    stepper.reduce(ReduceOp.SUM, [1.0, 2.0], [0])
    stepper.einsum("i,i->", [[1.0], [2.0]])
    assert [(e.step, e.operation) for e in stepper.log] == [
        (1, "reduce(Sum)"),
        (2, "einsum(i,i->)"),
    ]


def test_without_a_condition_the_result_is_never_looked_at():
    class Opaque:
        def __array__(self, *_, **__):
            raise AssertionError

        def elem_op(self, op, x):
            return self

    inner = Opaque()
    stepper = StepExecutor(StepExecutor(inner, NodeIndex(5)))
    assert stepper.elem_op(ElemOp.RELU, None) is inner
    assert (stepper.inner.inner, stepper.log, stepper.step_count) == (inner, [], 1)


@pytest.mark.parametrize(
    ("conditions", "steps"),
    [
        ([Always(), OnNaN(), NodeIndex(2)], [0, 1, 2]),
        ([NodeIndex(1)], [1]),
        ([OnNaN()], [2]),
        ([OnInf()], [1]),
        ([MagnitudeAbove(1)], [1]),
        ([OnOperation("elem_op(Relu)"), OnOperation("*Mult*")], [0, 2]),
        ([OnOperation(r"Div|Relu"), OnOperation(re.compile("^Mult"))], [0, 1]),
        ([OnOperation("elem_op*Div*")], [1]),  # a wildcard that is a valid expression too
        ([lambda entry: entry.mean == 0.5], [0]),
    ],
)
def test_conditions(conditions, steps):
    log = run_three(StepExecutor(NumpyExecutor(), *conditions)).log
    assert [entry.step for entry in log] == steps


def test_summary_and_clearing():
    stepper = StepExecutor(NumpyExecutor())
    stepper.add_condition(OnNaN())
    run_three(stepper)
    assert stepper.summary() == (
        "StepExecutor: 3 steps executed, 1 logged, 1 NaN entries, 0 Inf entries"
    )
    assert (stepper.has_nan_in_log(), stepper.has_inf_in_log()) == (True, False)
    stepper.clear_log()
    assert (stepper.log, stepper.step_count) == ([], 3)


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("extra", [[], [math.nan], [-math.inf], [math.inf, -math.inf]])
def test_statistics_match_numpy(library, extra):
    values = np.append(np.random.default_rng(0).normal(size=150_000), extra)
    tensor = values if library == "numpy" else pytest.importorskip("torch").tensor(values)
    entry = IntermediateValue.from_tensor(3, "x", tensor)
    with np.errstate(invalid="ignore"):
        expected = (np.nanmin(values), np.nanmax(values), values.mean())
    np.testing.assert_allclose((entry.min, entry.max, entry.mean), expected)
    assert (entry.has_nan, entry.has_inf) == (np.isnan(values).any(), np.isinf(values).any())
    assert (entry.shape, entry.element_count) == (values.shape, values.size)


def test_statistics_of_nothing_and_of_nothing_but_nan():
    empty = IntermediateValue(0, "x", (0, 2), 0.0, 0.0, 0.0, False, False, 0)
    assert IntermediateValue.from_tensor(0, "x", np.zeros((0, 2))) == empty
    entry = IntermediateValue.from_tensor(0, "x", math.nan)
    assert math.isnan(entry.min) and entry.has_nan and not entry.has_inf


def test_a_breakpoint_calls_or_raises():
    hits = []
    stepper = StepExecutor(NumpyExecutor(), OnInf(), NodeIndex(1), action=hits.append)
    stepper.add_condition(OnNaN(), "raise")
    with pytest.raises(BreakpointError, match=r"step 2, elem_op_binary\(Multiply\)") as caught:
        run_three(stepper)
    (hit,) = hits
    assert (hit.inputs[1].tolist(), hit.output.tolist()) == ([0, 1], [math.inf, 2])
    assert pickle.loads(pickle.dumps(caught.value)).entry.step == stepper.log[-1].step == 2


def test_pdb_opens_in_the_users_frame_and_steps_by_operations(monkeypatch, capsys):
    commands = "p 'last', last\np _inputs[0].tolist()\nn\np _output.tolist()\nc\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(commands))
    stepper = run_three(StepExecutor(NumpyExecutor(), NodeIndex(0), action="pdb"), last=7.0)
    shown = capsys.readouterr().out
    for text in ("run_three()", "('last', 7.0)", "[1.0, -2.0]", "Step 1,", "[inf, 2.0]"):
        assert text in shown
    assert "Step 2," not in shown
    assert len(stepper.log) == 1


@pytest.mark.parametrize(
    "arguments", [((OnNaN,), {}), ((OnNaN(),), {"action": "stop"}), ((), {"max_entries": 0})]
)
def test_bad_settings_are_refused(arguments):
    with pytest.raises(GradwoodError):
        StepExecutor(NumpyExecutor(), *arguments[0], **arguments[1])


def test_a_full_log_keeps_both_ends_and_says_so_everywhere(tmp_path):
    stepper = StepExecutor(NumpyExecutor(), Always(), max_entries=4)
    for _ in range(3):
        run_three(stepper)
    log = stepper.log
    assert [entry.step for entry in log] == [0, 1, 7, 8]
    assert stepper.summary().endswith(", 5 dropped")
    assert str(log).splitlines()[3] == "... 5 entries dropped before step 7"

    path = tmp_path / "log.jsonl"
    log.write_jsonl(path)
    lines = path.read_text().splitlines()
    assert [json.loads(line, parse_constant=pytest.fail)["max"] for line in lines[:2]] == [1, "inf"]
    assert str(Log.read_jsonl(path)) == str(log)
    assert first_divergence(Log.read_jsonl(path), stepper) is None
    path.write_text(lines[0] + "\n[]\n")
    with pytest.raises(GradwoodError, match="Line 2 of"):
        Log.read_jsonl(path)


def test_first_divergence():
    a, b = (run_three(StepExecutor(NumpyExecutor(), Always()), x).log for x in (1.0, 1.001))
    divergence = first_divergence(a, b)
    assert (divergence.step, divergence.field, divergence.a.min, divergence.b.min) == (
        2,
        "min",
        2,
        2.002,
    )
    assert first_divergence(a, b, rtol=0.01) is None
    assert "b: ended" in str(first_divergence(a, a[:2]))


def test_neither_torch_nor_numba_is_needed():
    program = """
import sys
sys.modules["torch"] = sys.modules["numba"] = None
from gradwood import debug
with debug.trace() as t:
    stepper = debug.StepExecutor(debug.NumpyExecutor(), debug.OnInf())
    t.check(stepper.elem_op_binary(debug.ElemOp.DIVIDE, [1.0], 0))
assert stepper.has_inf_in_log() and t.blame.lineno == 7
"""
    subprocess.run([sys.executable, "-c", program], check=True)
