"""Closures, hooks and states, as torch.optim.SGD has them."""

import copy

import pytest

import gradwood as gw

torch = pytest.importorskip("torch")

OPTIONS = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}


def closure_for(net):
    def closure():
        net.zero_grad()
        loss = net(torch.ones(2, 3)).square().mean()
        loss.backward()
        return loss

    return closure


@pytest.mark.parametrize("members", ["parameters", "named_parameters"])
def test_it_continues_from_torchs_state_with_a_closure(members):
    theirs = torch.nn.Linear(3, 2)
    oracle = torch.optim.SGD(getattr(theirs, members)(), **OPTIONS)
    oracle.step(closure_for(theirs))
    ours = copy.deepcopy(theirs)
    optimizer = gw.optim.SGD(ours.named_parameters(), lr=5)
    optimizer.load_state_dict(oracle.state_dict())
    with torch.no_grad():
        losses = optimizer.step(closure_for(ours)), optimizer.step(closure=closure_for(ours))
    torch.testing.assert_close(losses, tuple(oracle.step(closure_for(theirs)) for _ in "ab"))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    "other",
    [
        lambda net: torch.optim.Adam(net.parameters()),
        lambda net: torch.optim.SGD(net.parameters(), maximize=True),
        lambda net: torch.optim.SGD([net.bias]),
    ],
)
def test_a_state_that_means_something_else_is_refused(other):
    net = torch.nn.Linear(3, 2)
    with pytest.raises(gw.GradwoodError, match="The state is"):
        gw.optim.SGD(net, lr=1).load_state_dict(other(net).state_dict())


def test_step_hooks_run_until_they_are_removed():
    net, seen = torch.nn.Linear(3, 2), []
    optimizer = gw.optim.SGD(net, lr=1)
    optimizer.register_step_pre_hook(lambda *_: seen.append(net.bias.clone()))
    handle = optimizer.register_step_post_hook(lambda *_: seen.append(net.bias.clone()))
    optimizer.step(closure_for(net))
    torch.testing.assert_close(seen[0] - net.bias.grad, seen[1])
    handle.remove()
    optimizer.step()
    assert len(seen) == 3
