"""The private names of PyTorch that training uses exist, and do what they did."""

import pytest

from gradwood.loop import torch_internals as internals

torch = pytest.importorskip("torch")


def test_a_modules_members():
    norm = torch.nn.BatchNorm1d(2)
    assert internals.children_of(torch.nn.Sequential(norm)) == {"0": norm}
    assert list(internals.parameters_of(norm)) == ["weight", "bias"]
    assert internals.buffers_of(norm)["running_mean"] is norm.running_mean
    assert internals.children_of(torch.compile(norm))[internals.COMPILED_CHILD] is norm


def test_tensors():
    tensor = torch.tensor([3.0, 4.0])
    internals.foreach_multiply([tensor], 2)
    assert internals.foreach_norm([tensor])[0] == 10
    assert internals.version_of(tensor) == 1
    assert [part.tolist() for part in internals.sparse_parts(tensor.to_sparse())] == [
        [[0, 1]],
        [6, 8],
    ]
    assert internals.count_dispatch_modes() == 0


def test_optimizers_and_schedulers():
    optimizer = torch.optim.LBFGS([torch.ones(1, requires_grad=True)])
    assert hasattr(optimizer, internals.LBFGS_SIZE_CACHE)
    assert all(hasattr(optimizer, name) for name in internals.STEP_HOOKS)
    inner = torch.optim.lr_scheduler.ConstantLR(optimizer)
    chain = torch.optim.lr_scheduler.ChainedScheduler([inner])
    assert list(getattr(chain, internals.CHAINED_SCHEDULERS)) == [inner]


def test_distributed():
    assert callable(torch.distributed._broadcast_coalesced)
    assert {"_push_all_rebuilt_params", "_rebuild_buckets"} <= set(dir(torch.distributed.Reducer))
