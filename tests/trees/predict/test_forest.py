import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from trees.random_trees import N_FEATURES, as_sparse, leaf_of, random_rows, random_tree

from gradwood.trees.predict import shap, simd, traverse
from gradwood.trees.predict.forest import Forest, add_tree, compile_kernels, tree_leaves
from gradwood.trees.predict.simd_plan import DESCEND, KIND, plan_simd
from gradwood.trees.tree import LEAF

LAYOUTS = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "sparse": as_sparse,
}


def margins(forest, x, *arguments, order="C"):
    out = np.full((x.shape[0], forest.n_outputs), 0.1, np.float32, order)
    forest.add_margins(x, out, *arguments)
    return out


def by_traversal(forest, x, begin, end):
    out = np.full((len(x), forest.n_outputs), 0.1, np.float32)
    target = traverse.Destination(out.ravel(), out.shape[1], 1)
    traverse.walk_rows(x, forest._flat, begin, end, target, 1)
    return out


def by_simd(forest, x, begin, end, threads=1):
    out = np.full((len(x), forest.n_outputs), 0.1, np.float32)
    plan = plan_simd(forest._flat, forest.n_outputs)
    simd.add_margins_simd(x, plan, begin, end, out.ravel(), out.shape[1], 1, threads)
    return out


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("widths", [(1,), (3,), (1, 3)])
def test_walk_matches_plain_python(layout, widths):
    rng = np.random.default_rng(0)
    trees = [random_tree(rng, n, rng.choice(widths), shuffle=True) for n in (1, 2, 9, 40, 1, 17)]
    trees.append(random_tree(rng, 31, widths[0], chain=True))
    outputs = [index % 3 if tree.values.shape[1] == 1 else 0 for index, tree in enumerate(trees)]
    scales = rng.random(len(trees), np.float32)
    x = random_rows(rng, 150)
    leaves = np.array([[leaf_of(tree, row) for tree in trees] for row in x])
    expected = np.full((len(x), 3), 0.1, np.float32)
    for tree, output, scale, own in zip(trees, outputs, scales, leaves.T, strict=True):
        expected[:, output : output + tree.values.shape[1]] += tree.values[own] * scale

    forest, given = Forest(trees, outputs, 3, N_FEATURES, scales), LAYOUTS[layout](x)
    np.testing.assert_array_equal(forest.leaves(given), leaves)
    np.testing.assert_array_equal(forest.leaves(given, 2, 5), leaves[:, 2:5])
    np.testing.assert_array_equal(tree_leaves(trees[3], given), leaves[:, 3])
    np.testing.assert_array_equal(margins(forest, given), expected)
    np.testing.assert_array_equal(margins(forest, given, order="F"), expected)
    np.testing.assert_array_equal(margins(forest, LAYOUTS[layout](x[:1])), expected[:1])
    cache = np.full((3, len(x)), 0.1, np.float32)
    for tree, output, scale in zip(trees, outputs, scales, strict=True):
        add_tree(tree, given, cache[output : output + tree.values.shape[1]], scale, 2)
    np.testing.assert_array_equal(cache.T, expected)
    assert len(traverse._walk.signatures) == 1


@pytest.mark.parametrize("n_columns", [N_FEATURES, 2, 0])
@pytest.mark.parametrize(("n_outputs", "width"), [(1, 1), (3, 1), (3, 3)])
def test_one_row_gives_the_bits_of_a_batch(n_outputs, width, n_columns):
    rng = np.random.default_rng(1)
    sizes = rng.integers(1, 30, 2 * traverse.LANES + 5)
    trees = [random_tree(rng, n, width, chain=i % 7 == 0) for i, n in enumerate(sizes)]
    outputs = rng.integers(n_outputs - width + 1, size=len(trees))
    forest = Forest(trees, outputs, n_outputs, N_FEATURES)
    x = random_rows(rng, 40)[:, :n_columns]
    for span in (0, len(trees)), (3, 3 + traverse.LANES), (9, 9):
        alone = np.concatenate([margins(forest, row[None], *span) for row in x])
        np.testing.assert_array_equal(alone, by_traversal(forest, x, *span))
    assert len(traverse._walk_one.signatures) == 1


@pytest.mark.parametrize("seed", range(8))
def test_simd_gives_the_bits_of_traversal(seed):
    rng = np.random.default_rng(seed)
    width = 3 if seed % 4 == 3 else 1
    sizes = [1, 2, 3, 8, 256, 256, *rng.integers(1, 257, 12)]
    trees = [random_tree(rng, n, width, i % 5 == 0, seed % 2) for i, n in enumerate(sizes)]
    trees[4].nodes["left"][trees[4].nodes["right"][0]] = LEAF  # strands what lay below
    outputs = rng.integers(4 - width, size=len(trees))
    forest = Forest(trees, outputs, 3, N_FEATURES, rng.random(len(trees)))
    x = random_rows(rng, [1, 63, 512, 1301][seed // 2])
    for given in x, np.asfortranarray(x), x[:, :3]:
        for begin, end in (0, len(trees)), (3, 7), (5, 5):
            expected = by_traversal(forest, given, begin, end)
            assert by_simd(forest, given, begin, end, 1 + seed % 3).tobytes() == expected.tobytes()
    assert len(simd._run_steps.signatures) == 1


@pytest.mark.parametrize("seed", range(6))
def test_deep_trees_descend_their_tails_to_the_leaves_of_plain_python(seed):
    rng = np.random.default_rng(seed)
    width = 3 if seed % 3 == 2 else 1
    trees = [random_tree(rng, n, width, shuffle=seed % 2) for n in (257, 5, 2000, 1, 600)]
    trees.append(random_tree(rng, 270 + 20 * seed, width, chain=True))
    for tree in trees[::2]:  # numeric splits alone, which have their own loop
        tree.nodes["set_size"] *= seed < 3
    forest = Forest(trees, [0] * len(trees), width, N_FEATURES)
    x = random_rows(rng, 700)
    expected = np.full((len(x), width), 0.1, np.float32)
    for tree in trees:
        expected += tree.values[[leaf_of(tree, row) for row in x]]
    assert (plan_simd(forest._flat, width).steps[:, KIND] == DESCEND).sum() == 4
    assert by_simd(forest, x, 0, len(trees), 2).tobytes() == expected.tobytes()
    assert by_simd(forest, x, 2, 5).tobytes() == by_traversal(forest, x, 2, 5).tobytes()


def test_a_large_forest_goes_by_parts_and_groups_of_trees(monkeypatch):
    monkeypatch.setattr("gradwood.trees.predict.forest._PART_NODES", 60_000)
    monkeypatch.setattr("gradwood.trees.predict.simd_plan._GROUP_BYTES", 40_000)
    rng = np.random.default_rng(0)
    trees = [random_tree(rng, 300) for _ in range(7)] * 40
    for tree in trees:
        tree.nodes["set_size"] = np.minimum(tree.nodes["set_size"], 2)
    trees[150] = random_tree(rng, 3000, chain=True)  # so tall that its part is traversed
    forest, x = Forest(trees, np.arange(280) % 2, 2, N_FEATURES), random_rows(rng, 15_000)
    for begin, end, threads in (0, 280, 1), (5, 270, 2), (100, 101, 1), (9, 9, 1):
        expected = by_traversal(forest, x, begin, end)
        assert margins(forest, x, begin, end, threads).tobytes() == expected.tobytes()
    plans = [part.plan for part in vars(forest)["_parts"]]
    assert plans.count(None) == 1 and len(plans) > 2
    assert plans[0].beats_traversal(5, 50) and plans[0].group_size < 10


def test_simd_takes_a_forest_of_stumps_without_splits():
    rng = np.random.default_rng(0)
    forest, x = Forest([random_tree(rng, 1)] * 2, [0, 0], 1, N_FEATURES), random_rows(rng, 70)
    np.testing.assert_array_equal(by_simd(forest, x, 0, 2), by_traversal(forest, x, 0, 2))


@pytest.mark.parametrize("largest", [256, 257])
def test_results_depend_on_neither_batch_nor_threads_nor_path(largest):
    rng = np.random.default_rng(1)
    trees = ([random_tree(rng, 30) for _ in range(20)] * 5 + [random_tree(rng, largest)]) * 2
    forest, x = Forest(trees, [0] * len(trees), 1, N_FEATURES), random_rows(rng, 21_000)
    pieces = [margins(forest, part) for part in np.split(x[:500], [1, 2, 5, 70, 199])]
    assert "_parts" not in vars(forest), "small jobs should not pay for a plan"

    with ThreadPoolExecutor(3) as pool:
        wholes = list(pool.map(lambda threads: margins(forest, x, 0, None, threads), (1, 2, 5)))
    assert [part.plan.beats_traversal(1, 202) for part in forest._parts] == [True]
    for whole in wholes:
        np.testing.assert_array_equal(whole, by_traversal(forest, x, 0, len(trees)))
    leaves = forest.leaves(x[:300], 3, None, 2)
    np.testing.assert_array_equal(leaves[:40], forest.leaves(x[:40])[:, 3:])
    np.testing.assert_array_equal(np.concatenate(pieces), wholes[0][:500])


def test_wide_sparse_rows_match_their_dense_form():
    rng = np.random.default_rng(5)
    places = np.sort(rng.choice(3000, N_FEATURES, replace=False))
    trees = [random_tree(rng, 20) for _ in range(90)]
    for tree in trees:
        tree.nodes["feature"] = places[tree.nodes["feature"]]
    x = np.where(rng.random((800, 3000)) < 0.1, np.float32(1), np.float32(np.nan))
    x[:, places] = random_rows(rng, len(x))
    x[::50] = np.nan
    forest, sparse = Forest(trees, np.arange(90) % 2, 2, 3000), as_sparse(x)
    for end in 30, 90:  # searched, and spread out
        expected = by_traversal(forest, x, 0, end)
        np.testing.assert_array_equal(margins(forest, sparse, 0, end, 2, order="F"), expected)


def test_compiling_ahead_covers_every_kernel():
    compile_kernels()
    kernels = (
        traverse._walk,
        traverse._link,
        simd._run_steps,
        shap._add_exact,
        shap._add_approximate,
    )
    assert [len(each.signatures) for each in kernels] == [1] * len(kernels)


def test_predicting_imports_no_training_code():
    code = "import sys, gradwood.trees.predict.forest; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "gradwood.trees.predict.shap" in loaded
    assert not loaded & {f"gradwood.trees.{name}" for name in ("grow", "binning", "cuda")}


def test_absent_columns_are_missing():
    rng = np.random.default_rng(2)
    forest, x = Forest([random_tree(rng, 50)], [0], 1, N_FEATURES), random_rows(rng, 40)
    for n_columns in 2, 0:
        x[:, n_columns:] = np.nan
        for narrow in x[:, :n_columns], as_sparse(x[:, :n_columns]):
            np.testing.assert_array_equal(forest.leaves(narrow), forest.leaves(x))
            np.testing.assert_array_equal(forest.contributions(narrow), forest.contributions(x))


def test_no_trees_and_no_rows():
    rng = np.random.default_rng(3)
    x, empty = random_rows(rng, 50), Forest([], [], 2, N_FEATURES)
    assert (margins(empty, x) == np.float32(0.1)).all()
    assert not empty.interactions(x).any() and not empty.contributions(x, approximate=True).any()
    forest = Forest([random_tree(rng, 5)], [0], 1, N_FEATURES)
    assert margins(forest, x[:0]).shape == forest.leaves(x[:0]).shape == (0, 1)
    assert forest.contributions(x[:0]).shape == (0, 1, N_FEATURES + 1)


def test_what_would_take_a_kernel_out_of_bounds_is_refused():
    rng = np.random.default_rng(4)
    tree, x = random_tree(rng, 5), random_rows(rng, 4)
    forest = Forest([tree], [0], 1, N_FEATURES)
    with pytest.raises(IndexError, match="Trees 0 to 2"):
        forest.leaves(x, 0, 2)
    for out in np.zeros((3, 1), np.float32), np.zeros((4, 1)), np.zeros((4, 2), np.float32)[:, :1]:
        with pytest.raises(ValueError, match="4 contiguous"):
            forest.add_margins(x, out)
    with pytest.raises(ValueError, match="output beyond"):
        Forest([tree], [1], 1, N_FEATURES)


def test_an_interrupt_drops_the_blocks_not_yet_begun():
    begun = []

    def job(start, stop):
        begun.append(start)
        if start == 30:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        traverse.run_blocks(job, 1000, 10, 1)
    assert begun == [0, 10, 20, 30]
