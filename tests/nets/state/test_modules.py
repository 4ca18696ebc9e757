"""Train and eval modes, the owners of bare parameters, and replacing a parameter."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from nets.kit import assert_same_bits, make_batches, make_net, make_trainer, on
from torch import nn
from torch.nn.functional import mse_loss

import gradwood as gw
from gradwood import loop

BATCHES = make_batches(6, 6)


def modes(module):
    return {each.training for each in module.modules()}


def bare_trainer(parameters, *callbacks):
    tensors = [each[1] if isinstance(each, tuple) else each for each in parameters]
    return make_trainer(parameters, *callbacks, optimizer=torch.optim.SGD(tensors, 0.1))


@pytest.mark.parametrize("how", ["requires_grad", "optimizer"])
@pytest.mark.parametrize("in_eval", ["backbone", "all"])
def test_a_frozen_backbone_stays_in_eval_mode_and_the_rest_trains(how, in_eval):
    net = nn.Sequential(make_net(noisy=True), nn.Dropout(), nn.Linear(1, 1))
    (net if in_eval == "all" else net[0]).eval()
    net[0].requires_grad_(how != "requires_grad")
    before, held = copy.deepcopy(net[0]), net if how == "requires_grad" else net[2]
    trainer = make_trainer(net, optimizer=torch.optim.SGD(held.parameters(), 0.1))
    trainer.train(2, BATCHES.copy, val_fn=BATCHES.copy)
    trainer.predict(BATCHES[0][0])
    assert (modes(net[0]), net.training, net[1].training) == ({False}, True, True)
    assert_same_bits(net[0], before)


def test_a_part_that_is_thawed_then_trains_in_train_mode():
    net, seen = nn.Sequential(make_net(noisy=True), nn.Linear(1, 1)).eval(), []
    thaw = on("epoch_begin", lambda context: net[0].requires_grad_(context.epoch > 0) and None)
    net[0].requires_grad_(False)
    make_trainer(net, thaw, on("step_end", lambda _: seen.append(modes(net[0])))).train(
        2, BATCHES.copy
    )
    assert seen == [{False}] * 2 + [{True}] * 2


@pytest.mark.parametrize("affine", [True, False])
def test_a_loss_network_that_is_not_trained_stays_in_eval_mode(affine):
    class Distance(nn.BatchNorm1d):
        def forward(self, outputs, targets):
            return mse_loss(super().forward(outputs), targets)

    trainer, loss = make_trainer(make_net()), Distance(1, affine=affine).eval()
    trainer.set_loss(loss)
    trainer.train(1, BATCHES.copy, val_fn=BATCHES.copy)
    assert not loss.training and loss.num_batches_tracked == 0


@pytest.mark.parametrize("form", ["wrapped", "bare"])
def test_a_model_that_comes_in_eval_mode_trains_in_train_mode(form):
    net = make_net(noisy=True).eval()
    trainer = bare_trainer([*net.parameters()]) if form == "bare" else None
    (trainer or make_trainer(nn.DataParallel(net))).train(1, BATCHES.copy, lambda x: net(x))
    assert modes(net) == {True} and net[1].num_batches_tracked == 2


@pytest.mark.parametrize("form", ["closure", "list", "attribute", "partial", "helper"])
def test_modules_that_a_function_calls_are_evaluated_in_eval_mode(form):
    layer, dropout = nn.Linear(4, 1), nn.Dropout()
    layers, holder = [dropout, layer], SimpleNamespace(noise=dropout)
    functions = {
        "closure": lambda x: layer(dropout(x)),
        "list": lambda x: layers[1](layers[0](x)),
        "attribute": lambda x: layer(holder.noise(x)),
        "partial": partial(lambda noise, x: layer(noise(x)), dropout),
        "helper": lambda x: functions["closure"](x),
    }
    trainer, (inputs, targets) = bare_trainer([*layer.parameters()]), BATCHES[0]
    assert torch.equal(trainer.predict(inputs, functions[form]), layer(inputs))
    assert trainer.evaluate(BATCHES[:1], functions[form]) == mse_loss(layer(inputs), targets).item()
    assert layer.training and dropout.training


@pytest.mark.parametrize("given", ["parameters", "named_parameters"])
def test_the_owners_of_bare_parameters_have_their_buffers_saved(tmp_path, given):
    def build():
        nets = nn.Sequential(nn.BatchNorm1d(4, affine=False), nn.Linear(4, 4)), make_net(noisy=True)
        prefixes = [("first",), ("second",)] if given == "named_parameters" else [(), ()]
        parts = (getattr(net, given)(*prefix) for net, prefix in zip(nets, prefixes, strict=True))
        return nets, bare_trainer([each for part in parts for each in part])

    (first, second), trainer = build()
    seen, scores = [], iter([1, 0, 2])
    trainer.add_callback(on("epoch_end", lambda _: seen.append(copy.deepcopy((first, second)))))
    trainer.add_callback(loop.EarlyStopping(monitor="score", restore_best=True))
    trainer.add_callback(loop.Checkpoint(tmp_path, monitor="score"))
    trainer.add_metric("score", lambda *_: next(scores), maximize=False)
    trainer.train(3, BATCHES.copy, lambda x: second(first(x)), val_fn=BATCHES.copy)
    trainer.save(tmp_path / "weights")
    assert first[0].num_batches_tracked == second[1].num_batches_tracked == 4
    for source in ("weights", "best.ckpt"):
        nets, fresh = build()
        fresh.load(tmp_path / source)
        assert_same_bits(nn.ModuleList(nets), nn.ModuleList(seen[1]))
    assert given == "parameters" or "second.1.running_var" in safetensors.torch.load_file(
        tmp_path / "weights"
    )


def test_twin_owners_keep_their_own_buffers_and_a_file_may_have_none(tmp_path):
    def build():
        nets = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
        return nets, bare_trainer([each for net in nets for each in net.parameters()])

    (nets, trainer), (others, other) = build(), build()
    nets[1].running_mean += 1
    trainer.save(tmp_path / "weights")
    other.load(tmp_path / "weights")
    assert [net.running_mean[0] for net in others] == [0, 1]
    bare_trainer([torch.full((2,), 7.0) for _ in range(4)]).save(tmp_path / "weights")
    other.load(tmp_path / "weights")
    assert (others[1].bias[0], others[1].running_mean[0]) == (7, 1)


def test_a_module_that_is_only_called_resumes_with_its_buffers(tmp_path):
    def trained(epochs, resume=None):
        norm, net = nn.BatchNorm1d(4), make_net()
        trainer = make_trainer(net, loop.Checkpoint(tmp_path))
        trainer.train(epochs, BATCHES.copy, lambda x: net(norm(x)), resume=resume)
        return norm

    expected, _ = trained(2), trained(1)
    assert_same_bits(trained(2, tmp_path), expected)


@pytest.mark.parametrize(
    ("form", "key"), [("module", -4), ("module", "0.weight"), ("module", slice(1)), ("bare", 0)]
)
def test_a_replaced_parameter_is_used_and_trained(form, key):
    net, expected, values = make_net(), make_net(), torch.full((8, 4), 0.1)
    trainer = make_trainer(net) if form == "module" else bare_trainer([*net.named_parameters()])
    expected[0].weight.data.copy_(values)
    trainer.params[key] = [values] if isinstance(key, slice) else values
    assert (
        trainer.params["0.weight"]
        is net[0].weight
        is trainer.optimizer.param_groups[0]["params"][0]
    )
    for each, model in (trainer, net), (make_trainer(expected), expected):
        each.train_step(BATCHES[0], model)
    torch.testing.assert_close(net.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    "kind",
    [partial(gw.optim.SGD, momentum=0.9), torch.optim.Adam, torch.optim.Adagrad, torch.optim.LBFGS],
)
def test_a_replacement_of_another_shape_starts_afresh_in_the_middle_of_a_run(kind):
    if kind is torch.optim.Adagrad and torch.__version__ < "2.13":
        pytest.skip("this Adagrad makes its state only when it is constructed")

    def train(weights, epochs, *callbacks):
        nonlocal trainer
        trainer = make_trainer(weights, *callbacks, optimizer=kind(weights, lr=0.1))
        trainer.train(epochs, BATCHES.copy, lambda x: x[:, : len(weights[0])] @ weights[0])
        return weights[0]

    def replace(context):
        if context.global_step == 2:
            trainer.params[0] = new

    trainer, new = None, torch.ones(3, 1, requires_grad=True)
    expected = train([torch.ones(3, 1, requires_grad=True)], 1)
    assert train([torch.zeros(2, 1, requires_grad=True)], 2, on("step_begin", replace)) is new
    assert torch.equal(new, expected) and trainer.optimizer.state_dict()


def test_tied_weights_stay_tied_when_replaced():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    net[1].weight = net[0].weight
    make_trainer(net).params["1.weight"] = new = nn.Parameter(torch.eye(2))
    assert net[0].weight is net[1].weight is new


def test_a_forward_function_that_keeps_the_old_tensor_is_refused():
    trainer = bare_trainer([weight := torch.ones(4, 1, requires_grad=True)])
    trainer.params[0] = torch.zeros(4, 1)
    with pytest.raises(gw.GradwoodError, match="still uses the tensor that was replaced"):
        trainer.train_step(BATCHES[0], lambda x: x @ weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda params: params.append(torch.ones(1)), "not added or removed"),
        (lambda params: params.__setitem__(slice(2), [torch.ones(1)]), "one for one"),
        (lambda params: params.__setitem__(0, params[1]), "already"),
        (lambda params: params.__setitem__(0, 1.0), "must be a tensor"),
        (lambda params: params["0.wieght"], "Did you mean '0.weight'"),
    ],
)
def test_changes_that_could_not_take_effect_are_refused(change, message):
    with pytest.raises(gw.GradwoodError, match=message):
        change(make_trainer(make_net()).params)
