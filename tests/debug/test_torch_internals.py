"""The private names of PyTorch that the debugger uses exist. The import checks most of them."""

import pytest

torch = pytest.importorskip("torch")

from gradwood.debug import torch_internals as internals  # noqa: E402


def test_the_names_that_are_looked_up_late():
    add = torch.ops.aten.add.Tensor
    assert type(add) is internals.OpOverload
    assert getattr(add, internals.SCHEMA).name == "aten::add"
    assert internals.raw_operator(add)(torch.ones(1), torch.ones(1)) == 2
    assert callable(getattr(torch.nn.Module, internals.MODULE_CALL))
    assert callable(getattr(torch.autograd, internals.RUN_BACKWARD))
    assert callable(getattr(torch.nn.utils.clip_grad, internals.APPLY_CLIPPING))
    if torch.__version__ >= "2.13":  # overriding it only saves time
        assert callable(internals.DispatchMode._should_skip_dynamo)


def test_nodes_are_numbered_in_order():
    leaf, number = torch.ones(1, requires_grad=True), internals.next_node_number()
    assert internals.node_number((2 * leaf).grad_fn) == number
