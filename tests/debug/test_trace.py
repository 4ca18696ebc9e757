import gc
import inspect
import io
import math
import pickle
import sys
import threading
import weakref

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import gradwood as gw  # noqa: E402
from gradwood.debug import (  # noqa: E402
    Always,
    BreakpointError,
    NonFiniteError,
    OnInf,
    OnNaN,
    find_blame,
    first_divergence,
    trace,
)


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


class Root(nn.Module):
    def forward(self, x):
        return x.abs().sqrt()


ROOT_LINE = Root.forward.__code__.co_firstlineno + 1


def train(make_optimizer=torch.optim.AdamW, lr=0.01):
    torch.manual_seed(0)
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16), nn.BatchNorm1d(3), nn.Linear(8, 1))
    optimizer = make_optimizer(model.named_parameters(), lr=lr)
    for _ in range(2):
        model.zero_grad()
        model(torch.randn(4, 3, 8)).square().mean().backward()
        optimizer.step()
    return [*model.state_dict().values(), torch.get_rng_state()]


@pytest.mark.parametrize(
    "make",
    [torch.optim.AdamW, lambda p, lr: gw.optim.SGD(p, lr=lr, momentum=0.9, weight_decay=0.1)],
)
def test_results_have_the_same_bits_with_and_without_a_trace(make):
    with trace(Always()) as t:
        traced = train(make)
    assert all(map(torch.equal, traced, train(make)))
    assert t.blame is None
    assert {entry.phase for entry in t.log} == {"forward", "backward", "optimizer"}
    assert {entry.filename for entry in t.log} == {__file__}
    by_phase = {(entry.phase, entry.module) for entry in t.log}
    assert {("forward", "0.linear1"), ("backward", "0.linear1"), ("optimizer", None)} <= by_phase


def test_two_runs_diverge_where_they_first_differ():
    traces = [trace(Always()) for _ in range(3)]
    for t, lr in zip(traces, (0.01, 0.01, 0.02), strict=True):
        with t:
            train(lr=lr)
    assert first_divergence(traces[0], traces[1]) is None
    assert first_divergence(traces[0].log, traces[2].log).a.phase == "optimizer"


def test_a_blame_names_the_module_the_inputs_and_the_parameter():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Sequential(Root()))
    with trace() as t:
        model(torch.zeros(3, 2)).sum().backward()
        assert t.blame is not None
    blame = t.blame
    assert (blame.phase, blame.module, blame.lineno) == ("backward", "1.0", ROOT_LINE)
    assert blame.operation == "the gradient of aten.sqrt"
    assert blame.reached == "the gradient of the parameter 0.weight"
    assert [(entry.shape, entry.max) for entry in blame.inputs] == [((3, 2), 1), ((3, 2), 0)]
    assert blame.steps[-1].step == blame.step
    assert t.log == []
    assert "x.abs().sqrt()" in str(pickle.loads(pickle.dumps(NonFiniteError("Stopped.", blame))))


@pytest.mark.parametrize("form", [lambda x: x, lambda x: [x * 0, x], lambda x: x.sum().item()])
def test_check_serves_code_with_no_backward(form):
    with trace() as t:
        line = next_line()
        logs = torch.zeros(2).log() + torch.tensor([2.0, -1.0]).log()
        assert t.check(logs.nan_to_num()) is None
        assert t.check(torch.ones(2).masked_fill(torch.tensor([True, False]), -math.inf)) is None
        assert t.check(form(logs + 1)) is t.blame
    assert (t.blame.phase, t.blame.operation, t.blame.lineno) == ("forward", "aten.log", line)


def test_an_element_keeps_its_own_origin_through_random_moves():
    generator = torch.Generator().manual_seed(0)
    moves = [
        lambda x, order: x[order],
        lambda x, order: x.flip(0).roll(2, 1),
        lambda x, order: x.T.contiguous() * 2 + 1,
        lambda x, order: torch.cat([x, x]).index_select(0, order + 2),
        lambda x, order: torch.where(order > 1, x, x.T).double(),
        lambda x, order: x.clone().index_put_((order[:2],), x[:2]),
    ]
    for _ in range(15):
        picks = torch.randint(len(moves), (5,), generator=generator).tolist()
        order = torch.randperm(4, generator=generator)
        first = torch.rand(4, 4, generator=generator) < 0.5
        expected = first.float() * 1000  # the same moves, on finite stand-ins
        for pick in picks:
            expected = moves[pick](expected, order)
        with trace() as t:
            x = torch.where(first, torch.full((4, 4), -1.0).sqrt(), torch.full((4, 4), 2.0).acos())
            for pick in picks:
                x = moves[pick](x, order)
            t.check(x[1, 2])
        assert t.blame.operation == ("aten.sqrt" if expected[1, 2] >= 1000 else "aten.acos")


def test_a_breakpoint_raises_through_backward_and_leaves_pytorch_as_it_was():
    run_backward = torch.autograd._engine_run_backward
    with pytest.raises(BreakpointError) as caught, trace(OnInf(), action="raise"):
        Root()(torch.zeros(1, requires_grad=True)).backward()
    assert (caught.value.entry.phase, caught.value.entry.lineno) == ("backward", ROOT_LINE)
    assert torch.autograd._engine_run_backward is run_backward
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_faulty_predicate_is_not_mistaken_for_a_bad_operand():
    x = torch.ones(1)
    with pytest.raises(RuntimeError, match="breakpoint"), trace(lambda entry: entry + 1):
        x + x


def test_pdb_opens_at_the_users_line(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("p x.sum() + _inputs[0].sum()\nn\nc\n"))
    x = -torch.ones(2)
    with trace(lambda entry: entry.operation == "aten.log", action="pdb") as t:
        x.log().exp().sin()
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("x.log().exp()", "tensor(-4.)", "Step 1, aten.exp"))
    assert t.step_count == 3


def test_nested_traces_and_other_threads_do_not_add_steps():
    x = -torch.ones(2)
    with trace(OnNaN()) as outer:
        thread = threading.Thread(target=x.sqrt)
        thread.start()
        thread.join()
        blame = find_blame(x.log)
    assert outer.summary() == "Trace: 1 steps executed, 1 logged, 1 NaN entries, 0 Inf entries"
    assert outer.blame is blame


def test_a_trace_keeps_no_tensor_or_module_alive():
    with trace(Always()) as t:
        model = nn.Sequential(nn.Linear(2, 2))
        h = model(torch.ones(2)).masked_fill(torch.tensor([True, False]), -math.inf)
        h.logsumexp(0).backward()
        references = [weakref.ref(x) for x in (model, model[0].weight, h.untyped_storage())]
        del model, h
        gc.collect()
        assert [reference() for reference in references] == [None] * 3
    assert t.blame is None


def test_a_compiled_function_is_traced_and_compiles_afterwards():
    graphs = []
    compiled = torch.compile(
        lambda x: x.log() + 1,
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )
    with trace() as t:
        t.check(compiled(-torch.ones(1)))
    assert (t.blame.operation, graphs) == ("aten.log", [])
    compiled(torch.ones(1))
    assert len(graphs) == 1
