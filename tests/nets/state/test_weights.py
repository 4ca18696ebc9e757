import pytest
import safetensors.torch
import torch
from nets.kit import assert_same_bits, make_batches, make_net, make_trainer
from torch import nn

import gradwood as gw
from gradwood.loop.files.state_file import write_state


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.safetensors"


def contents(path):
    with safetensors.safe_open(path, "pt") as file:
        return set(file.keys()), file.metadata()


def of_tensors(params):
    return gw.Trainer(params, gw.optim.SGD(params, lr=0.1))


def tied_net():
    net = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    net[1].weight = net[0].weight
    return net


def test_buffers_survive_in_files_and_checkpoints(path, tmp_path):
    net = make_net(noisy=True)
    trainer = make_trainer(net, gw.loop.Checkpoint(tmp_path))
    trainer.train(1, lambda: make_batches(4, 4), net)
    trainer.save(path, "small", "mlp")
    names, metadata = contents(path)
    assert names == net.state_dict().keys()
    assert (metadata["name"], metadata["architecture"]) == ("small", "mlp")
    for source in (path, tmp_path / "best.ckpt"):
        make_trainer(fresh := make_net(noisy=True)).load(source)
        assert_same_bits(fresh, net)


def test_tied_weights_are_stored_once_and_stay_tied(path):
    net, fresh, untied = tied_net(), tied_net(), tied_net()
    untied[1].weight = nn.Parameter(torch.zeros(5, 3))
    make_trainer(net).save(path, "n", "a")
    assert contents(path)[0] == {"0.weight"}
    for other in (fresh, untied):
        make_trainer(other).load(path)
        assert_same_bits(other, net)
    assert fresh[0].weight is fresh[1].weight


def test_files_pass_to_and_from_safetensors_own_functions(path):
    net, theirs, ours = tied_net(), tied_net(), tied_net()
    make_trainer(net).save(path, "n", "a")
    safetensors.torch.load_model(theirs, path)
    safetensors.torch.save_model(theirs, str(path))
    make_trainer(ours).load(path)
    assert_same_bits(ours, net)


@pytest.mark.parametrize("names", [None, ["w", "b"], ["param_1", "param_0"], ["b", "param_0"]])
def test_lists_keep_types_and_shapes_under_any_names(path, names):
    params = [torch.randn(3, 2).T, torch.randn(4, dtype=torch.bfloat16)]
    if names is None:
        of_tensors(params).save(path, "n", "a")
    else:
        of_tensors(params).save_with_names(path, "n", "a", names)
    stored = safetensors.torch.load_file(path)
    torch.testing.assert_close([stored[name] for name in names or ["param_0", "param_1"]], params)
    as_list = [torch.zeros_like(param) for param in params]
    by_name = {name: torch.zeros_like(stored[name]) for name in stored}
    of_tensors(as_list).load(path)
    torch.testing.assert_close(as_list, params)
    if names in (None, ["w", "b"]):
        of_tensors(by_name).load(path)
        torch.testing.assert_close(by_name, stored)


def test_bad_saves_write_nothing(path):
    trainer = of_tensors([torch.ones(1), torch.ones(1)])
    with pytest.raises(ValueError, match="doesn't match"):
        trainer.save_with_names(path, "n", "a", ["one"])
    with pytest.raises(ValueError, match="Two tensors are named"):
        trainer.save_with_names(path, "n", "a", ["one", "one"])
    with pytest.raises(ValueError, match="no parameters"):
        of_tensors([]).save(path, "n", "a")
    assert not path.exists()


def test_bad_loads_change_nothing(path):
    of_tensors([torch.ones(1), torch.ones(2)]).save(path, "n", "a")
    params = [torch.zeros(1), torch.zeros(3)]
    with pytest.raises(gw.GradwoodError, match=r"shape \(2,\) for 'param_1', not \(3,\)"):
        of_tensors(params).load(path)
    with pytest.raises(gw.GradwoodError, match="'param_1', which the model lacks"):
        of_tensors(params[:1]).load(path)
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(gw.GradwoodError, match="cut off"):
        of_tensors(params).load(path)
    assert not params[0].any()


def test_load_takes_a_checkpoints_folder_and_explains_a_pickle(tmp_path):
    trained, fresh = make_net(), make_net()
    make_trainer(trained, gw.loop.Checkpoint(tmp_path)).train(1, lambda: make_batches(4))
    make_trainer(fresh).load(tmp_path)
    assert_same_bits(fresh, trained)
    torch.save(trained.state_dict(), tmp_path / "net.pt")
    with pytest.raises(gw.GradwoodError, match=r"written by torch\.save"):
        make_trainer(fresh).load(tmp_path / "net.pt")


def test_a_compiled_module_is_saved_under_its_own_names_in_a_new_folder(tmp_path):
    net, fresh = make_net(), make_net()
    net[0].bias.data.zero_()
    make_trainer(torch.compile(net, backend="eager")).save(tmp_path / "new" / "net", "a", "b")
    make_trainer(fresh).load(tmp_path / "new" / "net")
    assert_same_bits(fresh, net)


def test_parameters_that_would_not_be_trained_or_saved_are_noticed():
    parameters = make_net().parameters()
    optimizer = torch.optim.SGD(parameters)
    with pytest.raises(gw.GradwoodError, match="used up"):
        gw.Trainer(parameters, optimizer)
    with pytest.warns(UserWarning, match="holds none"):
        gw.Trainer(make_net(), optimizer)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
@pytest.mark.parametrize(
    "name", ["complex128", "complex64", "complex32", "float8_e8m0fnu", "uint32"]
)
def test_types_that_safetensors_lacks_are_kept(path, tmp_path, name, shape):
    def build(values):
        net = make_net()
        net.register_buffer("table", values.to(getattr(torch, name)))
        return net

    values = torch.full(shape, 4 + 1j / 3 if "complex" in name else 4)
    trainer = make_trainer(net := build(values), gw.loop.Checkpoint(tmp_path))
    trainer.train(1, lambda: make_batches(4))
    trainer.save(path)
    for source in (path, tmp_path):
        make_trainer(fresh := build(torch.ones(shape))).load(source)
        assert torch.equal(*(each.table.flatten().view(torch.uint8) for each in (fresh, net)))


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_tensor_that_no_file_can_hold_is_refused(tmp_path):
    with pytest.raises(gw.GradwoodError, match="sparse_csr"):
        write_state(tmp_path / "last.ckpt", {"graph": torch.eye(2).to_sparse_csr()})
