import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from gradwood import GradwoodError
from gradwood.optim import SGD, SGDOptions, SGDParamGroup, SGDParamState, update

both_libraries = pytest.mark.parametrize("make", [np.float32, torch.tensor], ids=["numpy", "torch"])


def random_options(rng):
    momentum = rng.choice([0, rng.uniform(0.1, 0.99)])
    nesterov = bool(momentum and rng.integers(2))
    return {
        "lr": rng.uniform(0.001, 0.3),
        "momentum": momentum,
        "dampening": 0 if nesterov else rng.choice([0, rng.uniform()]),
        "weight_decay": rng.choice([0, rng.uniform(0, 0.5)]),
        "nesterov": nesterov,
    }


@both_libraries
def test_known_values(make):
    plain, a, b = make([1.0]), make([1.0]), make([2.0])
    first = SGD({"p": plain}, SGDOptions(0.1))
    second = SGD({"a": a, "b": b}, SGDOptions(0.1, 0.1, 0, 2, True))
    gradient = make([-1.0])
    for _ in range(10):
        first.step({"p": gradient})
        second.step({"a": gradient, "b": gradient})
    values = [float(each[0]) for each in (plain, a, b, gradient)]
    assert values == pytest.approx([2.0, 0.540303, 0.620909, -1.0], abs=1e-6)


def test_options_and_state_are_plain_records():
    assert vars(SGDOptions(0.1, 1.0, 2.0, 3.0, True)) == {
        "lr": 0.1,
        "momentum": 1.0,
        "dampening": 2.0,
        "weight_decay": 3.0,
        "nesterov": True,
    }
    assert SGDParamState([1, 2]).momentum_buffer == [1, 2]


@pytest.mark.parametrize("seed", range(40))
def test_agrees_with_torch_over_random_options(seed):
    rng = np.random.default_rng(seed)
    dtype = [np.float32, np.float64][seed % 2]
    shapes = {"a": (), "b": (0,), "c": (7, 19), "d": (3, 2, 5)}
    arrays = {name: np.asarray(rng.normal(size=shape), dtype) for name, shape in shapes.items()}
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in arrays.items()}
    expected = copy.deepcopy(tensors)
    groups = [("ab", random_options(rng)), ("cd", random_options(rng))]
    oracle = torch.optim.SGD([{"params": [expected[n] for n in ns], **o} for ns, o in groups])
    on_arrays = SGD(
        [SGDParamGroup({n: arrays[n] for n in ns}, SGDOptions(**o)) for ns, o in groups]
    )
    on_tensors = SGD([{"params": [(n, tensors[n]) for n in ns], **o} for ns, o in groups])
    for _ in range(8):
        present = [name for name in shapes if rng.uniform() < 0.7]
        gradients = {name: np.asarray(rng.normal(size=shapes[name]), dtype) for name in present}
        for name in shapes:
            for each in (tensors, expected):
                each[name].grad = torch.tensor(gradients[name]) if name in present else None
        oracle.step()
        on_arrays.step(gradients)
        on_tensors.step()
        for name in present:
            np.testing.assert_array_equal(tensors[name].grad, gradients[name])
            np.testing.assert_array_equal(expected[name].grad, gradients[name])
    for name in shapes:
        torch.testing.assert_close(tensors[name], expected[name])
        np.testing.assert_array_equal(arrays[name], tensors[name].detach())
    assert len(update._step.signatures) <= 2


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_any_layout_gives_the_same_bits(seed, wrap):
    rng = np.random.default_rng(seed)
    start = rng.normal(size=(6, 9)).astype(np.float32)
    spaced = np.zeros((6, 18), np.float32)
    spaced[:, ::2] = start
    layouts = {"c": start.copy(), "f": np.asfortranarray(start), "spaced": spaced[:, ::2]}
    optimizer = SGD({name: wrap(each) for name, each in layouts.items()}, **random_options(rng))
    for order in "CFFC":
        gradient = np.asarray(rng.normal(size=(6, 9)), np.float32, order=order)
        optimizer.step(dict.fromkeys(layouts, wrap(gradient)))
    assert not np.array_equal(layouts["c"], start)
    np.testing.assert_array_equal(layouts["f"], layouts["c"])
    np.testing.assert_array_equal(layouts["spaced"], layouts["c"])
    assert not spaced[:, 1::2].any()


def test_channels_last_weights():
    start, gradient = torch.randn(2, 4, 3, 5, 5)
    weight = start.contiguous(memory_format=torch.channels_last)
    optimizer = SGD({"w": weight}, lr=0.5)
    optimizer.step({"w": gradient})
    optimizer.step({"w": gradient.contiguous(memory_format=torch.channels_last)})
    torch.testing.assert_close(weight, start - gradient)


def test_threads_divide_the_work_without_changing_it(monkeypatch):
    rng = np.random.default_rng(0)
    start = {name: rng.normal(size=size) for name, size in enumerate([5, 1000, 1, 333])}
    expected = {name: value - 0.5 * (value + 1) for name, value in start.items()}
    monkeypatch.setattr(update, "_GRAIN", 100)
    monkeypatch.setattr("gradwood.optim.arrays.thread_count", lambda: 7)
    SGD(start, lr=0.5, momentum=0.9).step({name: value + 1 for name, value in start.items()})
    np.testing.assert_equal(start, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_weight_is_updated(dtype):
    weight = torch.ones(1000, dtype=dtype)
    optimizer = SGD({"w": weight}, lr=0.25, momentum=0.5)
    for _ in range(2):
        optimizer.step({"w": torch.ones(1000, dtype=dtype)})
    assert weight.dtype == dtype and (weight == 1 - 0.25 - 0.375).all()


def test_numpy_half_precision_does_not_overflow_midway():
    weight = np.full(1000, 60000, np.float16)
    SGD({"w": weight}, lr=0.25, weight_decay=2).step({"w": np.zeros(1000)})
    assert (weight == 30000).all()


def test_gradients_may_come_from_anywhere():
    net, array = torch.nn.Linear(3, 1), np.zeros(3, np.float32)
    parameters, before = dict(net.named_parameters()), net.weight.detach().clone()
    output = torch.func.grad(lambda p: torch.func.functional_call(net, p, torch.ones(3)).sum())
    optimizer = SGD(net.named_parameters(), lr=1)
    optimizer.step(output(parameters))
    optimizer.step({"weight": np.ones((1, 3))})
    optimizer.step([("weight", torch.ones(1, 3).to_sparse()), ("bias", None)])
    torch.testing.assert_close(net.weight.detach(), before - 3)
    SGD({"a": array}, lr=1).step({"a": torch.ones(3, dtype=torch.bfloat16, requires_grad=True)})
    assert array.tolist() == [-1, -1, -1]


@both_libraries
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"bais": [1.0]}, "Did you mean 'bias'"),
        ({"bias": [1.0, 2.0]}, r"shape \(2,\)"),
        ({"bias": 1.0}, r"shape \(\)"),
        ({"bias": [1j]}, "not numbers of its kind"),
    ],
)
def test_a_bad_gradient_is_refused_before_anything_changes(make, bad, message):
    weight = make([1.0])
    groups = [SGDParamGroup({"weight": weight}), SGDParamGroup({"bias": make([1.0])})]
    optimizer = SGD(groups, lr=0.1, momentum=0.9)
    with pytest.raises(GradwoodError, match=message):
        optimizer.step({"weight": make([1.0]), **bad})
    assert weight[0] == 1 and not optimizer.state


@both_libraries
def test_a_buffer_of_the_wrong_size_never_reaches_the_kernel(make):
    optimizer = SGD({"w": make([1.0, 2.0])}, lr=0.1, momentum=0.9)
    optimizer.state["w"] = SGDParamState(make([1.0]))
    with pytest.raises(GradwoodError, match="momentum of 'w' has shape"):
        optimizer.step({"w": make([1.0, 1.0])})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda w: SGD({"w": w}), "needs a learning rate"),
        (lambda w: SGD({"w": w}, lr=-1), "lr must be"),
        (lambda w: SGD({"w": w}, lr=float("nan")), "lr must be"),
        (lambda w: SGD({"w": w}, lr=1, momentun=1), "Did you mean 'momentum'"),
        (lambda w: SGD({"w": w, "v": w}, lr=1), "'v' repeats 'w'"),
        (lambda w: SGD({"w": w.astype(int)}, lr=1), "floating-point"),
        (lambda w: SGD({"w": np.broadcast_to(w, (2, 2))}, lr=1), "writable"),
        (lambda w: SGD({"w": w, "t": torch.ones(1)}, lr=1), "all NumPy arrays, or all tensors"),
    ],
)
def test_bad_construction(build, message):
    with pytest.raises(GradwoodError, match=message):
        build(np.ones(2))


@both_libraries
def test_state_round_trips_as_a_copy(make):
    weight, gradients = make([1.0, 2.0]), {"w": make([0.5, -1.0])}
    first = SGD({"w": weight}, lr=0.1, momentum=0.9)
    first.step(gradients)
    state, twin = first.state_dict(), copy.deepcopy(weight)
    first.step(gradients)
    second = SGD({"w": twin}, lr=7)
    second.load_state_dict(state)
    second.step(gradients)
    assert twin.tolist() == weight.tolist()
    assert state["state"]["w"]["momentum_buffer"].tolist() == [0.5, -1.0]
    with pytest.raises(GradwoodError, match="other parameter names"):
        SGD({"v": twin}, lr=1).load_state_dict(state)


def test_torch_schedulers_drive_it_and_it_still_pickles():
    weight = torch.zeros(1)
    optimizer = SGD([weight], 1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(3):
        optimizer.step({"param_0": torch.ones(1)})
        scheduler.step()
    assert weight.item() == -1.75
    twin = pickle.loads(pickle.dumps(optimizer))
    twin.step({"param_0": torch.ones(1)})
    assert (twin.param_groups[0]["params"][0].item(), weight.item()) == (-1.875, -1.75)


def test_a_scheduler_may_cycle_a_momentum_that_was_not_given():
    ours, theirs = torch.zeros(1), torch.zeros(1)
    for weight, kind in (ours, SGD), (theirs, torch.optim.SGD):
        optimizer = kind([weight], lr=0.1)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=10)
        for _ in range(5):
            weight.grad = torch.ones(1)
            optimizer.step()
            scheduler.step()
    torch.testing.assert_close(ours, theirs)


def test_it_follows_a_module_that_changes_type():
    net = torch.nn.Linear(2, 1, bias=False)
    optimizer = SGD(net.named_parameters(), lr=1, momentum=0.5)
    before = net.weight.detach().double()
    for dtype in (torch.float32, torch.float64):
        net.to(dtype)
        optimizer.zero_grad()
        net(torch.ones(2, dtype=dtype)).sum().backward()
        optimizer.step()
    torch.testing.assert_close(net.weight.detach(), before - 2.5, atol=1e-6, rtol=0)


def test_autograd_notices_the_write():
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * weight).sum()
    SGD({"w": weight}, lr=1).step({"w": torch.ones(3)})
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_arrays_need_no_torch_and_the_trainer_says_how_to_get_it():
    program = """
import sys
sys.modules["torch"] = None
import numpy as np, gradwood as gw
gw.loop.EarlyStopping()
assert not {"numba", "rich"} & sys.modules.keys()
weight = np.ones(2, np.float32)
gw.optim.SGD({"w": weight}, lr=1).step({"w": weight.copy()})
assert not weight.any()
gw.Trainer
"""
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "MissingExtraError" in errors and "pip install" in errors and "[torch]" in errors
