"""The net for tables, on plain arrays."""

import json
from dataclasses import replace

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from gradwood.loop import Callback, CallbackAction, Checkpoint, EarlyStopping  # noqa: E402
from gradwood.nets.table import batches  # noqa: E402
from gradwood.nets.table.batches import FoldRows, FoldShard, LargeFolds  # noqa: E402
from gradwood.nets.table.inputs import InputMap, Inputs  # noqa: E402
from gradwood.nets.table.network import Network, Shape  # noqa: E402
from gradwood.nets.table.optimizer import orthogonalized  # noqa: E402
from gradwood.nets.table.targets import NetTarget  # noqa: E402
from gradwood.nets.table.training import SCORE, NetParams, train  # noqa: E402

CATEGORICAL = [False, True, False, False, True]
RECIPE = NetParams(2, 16, 2, 3, 8, epochs=4, batch_size=32, learning_rate=0.02, weight_decay=0.1)


def table(n, seed=0):
    rng = np.random.default_rng(seed)
    columns = [rng.normal(size=n), rng.integers(6, size=n), rng.random(n) < 0.3]
    columns += [rng.integers(4, size=n), rng.geometric(0.1, size=n)]
    x = np.column_stack(columns).astype(np.float32)
    y = np.sin(2 * x[:, 0]) + (x[:, 1] == 2) + 0.1 * rng.normal(size=n)
    x[rng.random(x.shape) < 0.05] = np.nan
    return x, y


def run(parts, recipe=RECIPE, **keywords):
    held = [FoldRows(*table(40 + fold, 9)) for fold in range(len(parts))]
    truth = np.concatenate([part.labels for part in held])

    def rmse(outputs):
        return float(np.sqrt(np.mean((outputs[:, 0] - truth) ** 2)))

    target = NetTarget("regression", (-9, 9))
    return train(parts, held, CATEGORICAL, target, [0.0], recipe, rmse, **keywords)


@pytest.mark.parametrize("runs", [2**11, 8])
def test_a_large_folds_steps_hold_each_row_once_however_the_rows_are_divided(monkeypatch, runs):
    monkeypatch.setattr(batches, "_CHUNK_CELLS", 2000)
    monkeypatch.setattr(batches, "_RUNS_IN_A_CHUNK", runs)
    x, totals = table(1000)[0], (1000, 777)
    inputs = InputMap.learn(x, CATEGORICAL, 8)

    def steps(start, stop):
        """For each step and fold, the rows that count. A row's label is its overall index."""

        def take(index):
            return FoldRows(x[start + index], start + index * 1.0)

        shares = [FoldShard(range(start, min(stop, n)), n, 1, take, x) for n in totals]
        epoch = LargeFolds(shares, inputs, NetTarget("regression")).shuffled(32, np.uint64(5))
        actual = []
        for batch in epoch:
            labels, weights = batch.targets or (torch.empty(0, 2),) * 2
            actual.append([labels[:, k][weights[:, k] > 0].tolist() for k in range(2)])
            assert batch.size == sum(map(len, actual[-1])) / 2
            assert not batch.size or weights.mean() == pytest.approx(1)
        assert len(actual) == len(epoch)
        return actual

    whole, parts = (
        steps(0, 1000),
        [steps(*ends) for ends in [(0, 3), (3, 3), (3, 800), (800, 1000)]],
    )
    for fold, total in enumerate(totals):
        rows = [row for step in whole for row in step[fold]]
        assert rows != sorted(rows) == list(range(total))
        for step, *divided in zip(whole, *parts, strict=True):
            assert sorted(step[fold]) == sorted(row for share in divided for row in share[fold])


def test_inputs_are_bounded_whatever_the_cells_hold():
    inputs = InputMap.learn(table(200)[0], CATEGORICAL, 8)
    wild = np.array([[3e38, 5000, -3e38, 1e-45, 2**24 - 1], [np.nan] * 5], np.float32)
    values, places, slots = inputs.apply(wild)
    assert values.abs().max() <= 3
    assert places[0].tolist() == [8, pytest.approx(0)]
    assert slots.tolist() == [[0, 1], [0, 1]]  # unseen and missing share a feature's first slot
    assert values[1].tolist() == [0, 0, 0, 1, 1, 1]


def test_common_categories_have_a_slot_each_and_rare_ones_share():
    x = np.array([[7] * 3 + [0] * 4 + [3, 3, 5]], np.float32).T
    slots = InputMap.learn(x, [True], 8).apply(x).slots[:, 0]
    assert slots.tolist() == [2] * 3 + [1] * 4 + [0] * 3


def test_a_common_value_leaves_knots_for_the_rest():
    x = np.concatenate([np.zeros(9900), np.arange(1, 101)]).astype(np.float32)[:, None]
    assert len(np.unique(InputMap.learn(x, [False], 16).knots)) > 8


def test_each_member_is_the_perceptron_that_its_factors_describe():
    x, _ = table(60)
    inputs = InputMap.learn(x, CATEGORICAL, 5)
    network = Network(inputs, Shape(folds=2, members=3, width=7, depth=3, embedding=2, outputs=4))
    generator = torch.Generator().manual_seed(0)
    for weights in network.parameters():
        weights.data.normal_(0, 0.5, generator=generator)
    encoded = inputs.apply(x)
    actual = network(Inputs(*(part[None] for part in encoded))).detach().numpy()

    w = {name: t.double().numpy() for name, t in network.state_dict().items()}
    values, places, slots = (part.numpy() for part in encoded)
    for fold, member in np.ndindex(2, 3):
        columns = list(values.T)
        for feature, knots in enumerate(inputs.knots):
            n = len(np.unique(knots)) - 1
            for rises in w["ramps"][fold, feature, :, :n] * 12 / np.sqrt(n):
                heights = np.cumsum([0, *rises]) - rises.sum() / 2
                columns.append(np.interp(places[:, feature], np.arange(n + 1), heights))
        columns += [8 * row[slot] for row in w["slots"][fold] for slot in slots.T]
        units = w["first"][fold] @ (np.array(columns) * (1 + 4 * w["input_scales"][fold].T))
        units = units * w["first_factors"][fold, member] + w["first_biases"][fold, member]
        for layer in range(2):
            index = layer, fold, member
            units = w["hidden"][layer, fold, 0] @ (units.clip(0) * w["in_factors"][index].T)
            units = units * w["out_factors"][index] + w["biases"][index]
        expected = w["heads"][fold, member] @ units.clip(0) + w["head_biases"][fold, member]
        np.testing.assert_allclose(actual[fold, member], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("shape", [(3, 8, 20), (2, 2, 20, 8)])
def test_orthogonalizing_keeps_the_singular_vectors_and_evens_the_values(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 1e-3
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    middle = left.mT @ orthogonalized(matrices) @ right.mT
    values = middle.diagonal(dim1=-2, dim2=-1)
    assert torch.allclose(middle, values.diag_embed(), atol=1e-4)
    assert 0.6 < values.min() <= values.max() < 1.3


def test_a_fold_learns_nothing_from_another_folds_labels():
    first, (x, y) = FoldRows(*table(100)), table(90, 1)
    one, other = (run([first, FoldRows(x, labels)]).held_out for labels in (y, 100 * y[::-1]))
    np.testing.assert_array_equal(one[:40], other[:40])
    assert not np.allclose(one[40:], other[40:])


def test_rows_without_weight_teach_nothing():
    x, y = table(100)
    weights = np.arange(100) % 2 * 7.0
    one, other = (
        run([FoldRows(x, labels, weights)]) for labels in (y, np.where(weights > 0, y, 50))
    )
    np.testing.assert_array_equal(one.held_out, other.held_out)


def test_the_best_epoch_is_the_one_kept():
    stopping = EarlyStopping(3, monitor=SCORE, restore_best=True)
    x, y = table(60)
    outcome = run([FoldRows(x, y[::-1])], replace(RECIPE, epochs=50), callbacks=[stopping])
    x, y = table(40, 9)
    assert len(outcome.scores) < 50
    assert np.sqrt(np.mean((outcome.predictor.predict(x)[:, 0] - y) ** 2)) == pytest.approx(
        min(outcome.scores)
    )


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    class Halt(Callback):
        def on_step_end(self, context):
            return CallbackAction.STOP if context.global_step == 5 else None

    parts = [FoldRows(*table(100)), FoldRows(*table(90, 1))]
    run(parts, callbacks=[Checkpoint(tmp_path), Halt()])
    resumed, unbroken = run(parts, resume=tmp_path), run(parts)
    np.testing.assert_array_equal(resumed.held_out, unbroken.held_out)
    assert resumed.scores == unbroken.scores


@pytest.mark.parametrize("metric", ["", "rmsle"])
def test_a_restored_net_predicts_the_same(metric):
    x, y = table(60)
    parts, target = (
        [FoldRows(x, np.exp(y))],
        NetTarget("regression", (0, 9), 1.5, 1.2, metric=metric),
    )
    net = train(parts, parts, CATEGORICAL, target, [1.5], RECIPE, np.mean).predictor
    restored = net.restore(json.loads(json.dumps(net.describe())), net.arrays(), x.shape[1])
    np.testing.assert_array_equal(restored.predict(x), net.predict(x))


def test_the_callers_torch_is_left_as_it_was():
    random, threads = torch.get_rng_state(), torch.get_num_threads()
    run([FoldRows(*table(50))], threads=threads + 1)
    assert torch.equal(torch.get_rng_state(), random)
    assert torch.get_num_threads() == threads
