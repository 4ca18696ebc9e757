"""Training and prediction on the device must equal the CPU's, bit for bit.

test_cuda.py runs these under the simulator, which must be chosen before Numba is imported. With a
GPU, name this file to pytest.
"""

import pickle

import numpy as np
import pytest
from numba import cuda

import gradwood as gw
from gradwood.boost.data.dmatrix import dataset_of
from gradwood.boost.learner import model_of
from gradwood.debug import NonFiniteError
from gradwood.matrix.batches import Batches
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime import scratch, workers
from gradwood.trees.binning import edges
from gradwood.trees.cuda import host_array, is_device_array, matrix
from gradwood.trees.cuda.bins import find_cuts
from gradwood.trees.grow import builder
from gradwood.trees.grow.phases import quantize

TYPES = ["q", "q", "c", "c", "q"]
SMALL = {"max_bin": 8, "max_depth": 2, "min_child_weight": 0.1, "nthread": 1}


def table(n_rows=48, seed=0):
    """Numbers, few and many categories, missing values, and a column that ties with the first."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n_rows, 5)).astype(np.float32)
    x[:, 2], x[:, 3] = rng.integers(0, 3, n_rows), 2 * rng.integers(0, 7, n_rows)
    signal = x[:, 0] - x[:, 1] + 2 * (x[:, 2] == 1) + 2 * (x[:, 3] % 4 == 0) - 2
    x[rng.random(x.shape) < 0.1] = np.nan
    x[:, 4] = x[:, 0]
    return x, signal + rng.standard_normal(n_rows) / 4


def train(device, parameters, x, y, rounds=2, objective=None, **fields):
    data = gw.DMatrix(x, y, **fields)
    learner = gw.Learner({**SMALL, **parameters, "device": device})
    for number in range(rounds):
        learner.update_one_iter(number, data, objective)
    return learner, data


def same(parameters, x, y, **options):
    """Check the model, and the margins that training kept. Return both learners."""
    cpu, data = train("cpu", parameters, x, y, **options)
    gpu, device_data = train("cuda", parameters, x, y, **options)
    assert any(len(tree.nodes) > 1 for tree in model_of(cpu).trees)
    assert gpu.save_raw() == cpu.save_raw()
    assert gpu.predict(device_data).tobytes() == cpu.predict(data).tobytes()
    return cpu, gpu


def same_predictions(cpu, gpu, x, **options):
    ours, theirs = gpu.inplace_predict(x, **options), cpu.inplace_predict(x, **options)
    assert (ours.shape, ours.tobytes()) == (theirs.shape, theirs.tobytes())


def test_categories_missing_values_and_weights():
    x, y = table()
    weights = np.random.default_rng(1).exponential(size=len(y))
    parameters = {"objective": "binary:logistic", "max_depth": 3, "scale_pos_weight": 2}
    cpu, gpu = same(parameters, x, y > 0, weight=weights, feature_types=TYPES)
    assert any(tree.nodes["set_size"].max() > 1 for tree in model_of(cpu).trees)
    other = table(9, seed=1)[0]
    other[:3, 3] = -1, 1, 2**25
    same_predictions(cpu, gpu, other)
    same_predictions(cpu, gpu, other, type=1, layer_begin=1, base_margin=y[:9], strict_shape=True)
    same_predictions(cpu, gpu, other[:0])
    narrow = gw.DMatrix(other[:, :2].copy())
    assert gpu.predict(narrow).tobytes() == cpu.predict(narrow).tobytes()


def test_sampling_and_constraints_leaf_by_leaf():
    parameters = {
        "grow_policy": "lossguide",
        "max_depth": 0,
        "max_leaves": 4,
        "subsample": 0.7,
        "colsample_bynode": 0.7,
        "max_thresholds": 2,
        "alpha": 0.1,
        "max_delta_step": 1.5,
        "monotone_constraints": (1, 1, 0, 0, 0),
        "interaction_constraints": [[0, 2, 3], [1, 4]],
    }
    same(parameters, *table(), feature_types=TYPES)


@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
def test_classes(strategy):
    x, y = table(24)
    parameters = {"objective": "multi:softprob", "num_class": 3, "multi_strategy": strategy}
    parameters["max_depth"] = 1 if strategy == "one_output_per_tree" else 2
    cpu, gpu = same(parameters, x, np.digitize(y, [-1, 0.5]), feature_types=TYPES)
    same_predictions(cpu, gpu, x[:5])
    for learner in (cpu, gpu):
        learner.set_param("objective", "multi:softmax")
    same_predictions(cpu, gpu, x[:5])


@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
def test_outputs_of_unlike_sizes_sampled_by_gradient(strategy):
    x, y = table(24)
    parameters = {"multi_strategy": strategy, "subsample": 0.7, "sampling_method": "gradient_based"}
    same(parameters | {"max_depth": 1}, x, np.column_stack([1e12 * y, y]), rounds=1)


def test_sparse_rows_and_several_words():
    rng = np.random.default_rng(2)
    dense = rng.integers(0, 3, (40, 14)).astype(np.float32)
    stored = rng.random(dense.shape) < np.where(np.arange(14) % 4 == 1, 0.1, 0.8)
    stored[:, 1], stored[7] = np.arange(40) < 5, False
    y = 9 * stored[:, 1] + stored[:, 12] * dense[:, 12] + rng.random(40)
    starts = np.concatenate([[0], np.cumsum(stored.sum(axis=1))])
    x = SparseRows(starts, np.nonzero(stored)[1].astype(np.int32), dense[stored], dense.shape)
    cpu, gpu = same({}, x, y, rounds=1)
    assert {1, 12} <= set(model_of(cpu).trees[0].nodes["feature"].tolist())
    same_predictions(cpu, gpu, x)


def test_more_bins_than_a_byte_holds():
    x = np.random.default_rng(3).standard_normal((270, 1)).astype(np.float32)
    same({"max_bin": 300, "max_depth": 1}, x, x[:, 0] > 1.9, rounds=1)


def test_gradients_rounded_as_for_a_large_table():
    n_rows = quantize._PACKED_MIN_ROWS
    x = (np.arange(n_rows, dtype=np.float32) % 5)[:, None]
    same({"max_depth": 1}, x, x[:, 0] + np.random.default_rng(4).random(n_rows), rounds=1)


@pytest.mark.parametrize(
    "objective",
    [
        "reg:squaredlogerror",
        "reg:pseudohubererror",
        "reg:gamma",
        "reg:tweedie",
        "count:poisson",
        "binary:hinge",
        "reg:absoluteerror",  # from the CPU
    ],
)
def test_objectives(objective):
    x, y = table(16)
    y = y > 0 if objective == "binary:hinge" else np.exp(y / 2)
    x = x[:, :1].copy()
    same_predictions(*same({"objective": objective, "max_depth": 1}, x, y), x[:4])


@pytest.mark.parametrize(
    "parameters",
    [
        {"booster": "dart", "one_drop": True},
        {"sampling_method": "gradient_based", "subsample": 0.6, "num_parallel_tree": 2},
        {"updater": "grow_quantile_histmaker,prune"},
    ],
)
def test_rounds_that_need_the_host(parameters):
    x, y = table(16)
    same({**parameters, "max_depth": 1}, x[:, :2].copy(), y)


def test_a_custom_objective():
    x, y = table(16)
    same({"max_depth": 1}, x, y, objective=lambda margin, _: (margin - y, np.ones(16)))


def test_changing_device_and_labels_between_rounds():
    x, y = table(16)
    models = []
    for devices in (["cpu"] * 5, ["cuda", "cuda", "cpu", "cuda", "cuda"]):
        learner, data = gw.Learner({**SMALL, "max_depth": 1}), gw.DMatrix(x[:, :2].copy(), y)
        for number, device in enumerate(devices):
            learner.set_params({"device": device, "eta": 1 / (2 + number)})
            if number == 4:
                data.set_info(label=-y, base_margin=y / 2)
            learner.update_one_iter(number, data)
        models.append((learner.save_raw(), learner.eval_one_iter(0, [data], ["training"])))
    assert models[0] == models[1]


def test_gradients_that_are_not_finite_are_blamed():
    x, y = table(8)
    margin = np.where(np.arange(8) == 5, 200, 0)
    with pytest.raises(NonFiniteError, match="gradients of round 0") as caught:
        train("cuda", {"objective": "count:poisson"}, x, y * y, base_margin=margin)
    assert caught.value.blame.rows == (5,)


@pytest.fixture
def to_device(monkeypatch):
    """The simulator's arrays lack the interface by which libraries share memory."""
    if cuda.config.ENABLE_CUDASIM:
        fake = type(cuda.to_device(np.zeros(1)))
        monkeypatch.setattr(fake, "__cuda_array_interface__", {}, raising=False)
        monkeypatch.setattr(cuda, "as_cuda_array", lambda array: array, raising=False)
    return cuda.to_device


def test_arrays_on_the_device_stay_there(to_device, monkeypatch):
    x, y = table(24)
    cpu, data = train("cpu", {}, x, y, feature_types=TYPES)
    monkeypatch.setattr(matrix.DeviceMatrix, "array", property(lambda _: pytest.fail("copied")))
    marked = to_device(np.nan_to_num(x, nan=-9).astype(np.float64))
    gpu, _ = train("cuda", {}, marked, to_device(y), missing=-9, feature_types=TYPES)
    assert gpu.save_raw() == cpu.save_raw()
    predictions = gpu.inplace_predict(to_device(np.asfortranarray(x)))
    assert predictions.copy_to_host().tobytes() == cpu.inplace_predict(x).tobytes()
    held_out = gw.xgb.DMatrix(to_device(x), y, feature_types=TYPES)
    assert gpu.predict(held_out).tobytes() == cpu.predict(data).tobytes()
    assert gpu.evaluate([held_out], ["set"]) == cpu.evaluate([data], ["set"])


def test_arrays_on_the_device_serve_the_cpu(to_device):
    x, y = table(12)
    cpu, data = train("cpu", {}, x, y)
    learner, there = train("cpu", {}, to_device(x), y)
    assert learner.save_raw() == cpu.save_raw()
    with pytest.warns(UserWarning, match="copied to the CPU"):
        assert np.array_equal(learner.inplace_predict(to_device(x)), cpu.predict(data))
    learner.set_param("device", "cuda")
    with pytest.warns(UserWarning, match="computed on the CPU"):
        assert np.array_equal(learner.predict(there, 2), cpu.predict(data, 2))
    assert there.num_nonmissing() == data.num_nonmissing()
    assert np.array_equal(dataset_of(there.slice([3, 1])).features.x, x[[3, 1]], equal_nan=True)
    unpickled = pickle.loads(pickle.dumps(there))
    assert np.array_equal(dataset_of(unpickled).features.x, x, equal_nan=True)


def test_estimators_take_arrays_on_the_device(to_device):
    pytest.importorskip("sklearn")
    x, y = table(12)
    for kind, labels in ((gw.xgb.XGBRegressor, y), (gw.xgb.XGBClassifier, 3 * (y > 0))):
        options = {"n_estimators": 1, "max_depth": 1, "min_child_weight": 0}
        on_cpu = kind(**options).fit(x, labels)
        expected = on_cpu.predict(x)
        estimator = kind(**options, device="cuda").fit(to_device(x), to_device(labels))
        predicted = estimator.predict(to_device(x))
        assert is_device_array(predicted) and np.array_equal(host_array(predicted), expected)
        assert estimator.score(to_device(x), to_device(labels)) == on_cpu.score(x, labels)
    chances = estimator.predict_proba(to_device(x))
    assert is_device_array(chances) and np.array_equal(host_array(chances), on_cpu.predict_proba(x))
    assert isinstance(estimator.predict(x), np.ndarray)
    text = estimator.fit(to_device(x), np.where(y > 0, "yes", "no")).predict(to_device(x))
    assert text.tolist() == np.where(expected, "yes", "no").tolist()


def test_batches_with_bins_on_disk(tmp_path, monkeypatch):
    x, y = table(24)
    batches = Batches(x.shape, lambda: np.array_split(x, 3), folder=tmp_path)
    cpu, data = train("cpu", {}, x, y, feature_types=TYPES)
    with scratch.limited(1, tmp_path):
        gpu, binned = train("cuda", {}, batches, y, feature_types=TYPES)
    assert gpu.save_raw() == cpu.save_raw()
    with monkeypatch.context() as patch:
        patch.setattr("gradwood.boost.engine.predict.add_to_batches", None)  # the CPU's way
        fresh = gpu.predict(gw.DMatrix(batches, feature_types=TYPES))
    assert fresh.tobytes() == cpu.predict(data).tobytes()
    batches.read = None  # only the bins are left
    for learner, rows in ((cpu, data), (gpu, binned)):
        learner.update_one_iter(2, rows)
    assert gpu.predict(binned, layer_end=3).tobytes() == cpu.predict(data).tobytes()


def test_min_data_in_leaf_is_refused_only_for_training():
    x, y = table(8)
    with pytest.raises(gw.GradwoodError, match="min_data_in_leaf does not run on a GPU"):
        train("cuda", {"min_child_samples": 2}, x, y)
    learner, data = gw.Learner({**SMALL, "min_data_in_leaf": 2}), gw.DMatrix(x, y)
    learner.update_one_iter(0, data)
    expected = learner.predict(data)
    learner.set_params({"device": "cuda"})
    assert np.array_equal(learner.predict(gw.DMatrix(x)), expected)


@pytest.mark.parametrize("name", ["refit_leaves", "split_projections"])
def test_leaves_are_not_refitted(name):
    with pytest.raises(gw.GradwoodError, match=f"{name} does not run on a GPU"):
        train("cuda", {name: 1}, *table(8))


def test_several_workers_are_refused():
    class Twins(workers.Workers):
        size = 2

    with workers.joined(Twins()), pytest.raises(gw.GradwoodError, match="several workers"):
        train("cuda", {}, *table(8))


def test_a_tree_that_outgrows_its_room(monkeypatch):
    monkeypatch.setattr(builder, "_FIRST_CAPACITY", 3)
    x, y = table(16)
    same({}, x[:, :2].copy(), y, rounds=1)


def test_bad_arrays_on_the_device(to_device):
    x, y = table(8)
    x[3, 1] = np.inf
    with pytest.raises(gw.GradwoodError, match="row 3, column 1"):
        gw.DMatrix(to_device(x))
    with pytest.raises(gw.GradwoodError, match="2-dimensional"):
        gw.DMatrix(to_device(y))
    x[3, 1:3] = 0.5
    with pytest.raises(gw.GradwoodError, match="categorical value in column 2"):
        train("cuda", {}, to_device(x), y, feature_types=TYPES)


def test_cuts_from_a_sample(to_device, monkeypatch):
    monkeypatch.setattr(edges, "_SAMPLE_ROWS", 0)
    x, y = table(1030)
    x[:, 4], x[[7, 300], 3], x[[8, 301], 4] = np.nan, (99, 98), (1, 2)
    arguments = 2, np.array(TYPES) == "c", np.float32(y * y), 1
    found = find_cuts(matrix.DeviceMatrix(to_device(x)), *arguments)
    for ours, theirs in zip(found, edges.find_cuts(x, *arguments), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_fit_with_its_defaults():
    x, y = table(40)
    frame = pytest.importorskip("pyarrow").table({"a": x[:, 0], "b": x[:, 1], "y": y})
    changes = {"rounds": 2, "folds": 2, "max_depth": 1}
    cpu, gpu = (gw.fit(frame, "y", set=changes, device=device) for device in ("cpu", "cuda"))
    assert np.array_equal(gpu.predict(frame), cpu.predict(frame))


def test_too_little_memory(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("[2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY")

    monkeypatch.setattr(cuda, "device_array", refuse)
    with pytest.raises(gw.GradwoodError, match=r"too little memory.*device='cpu'"):
        train("cuda", {}, *table(8))
