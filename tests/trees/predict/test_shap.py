from functools import cache
from itertools import combinations
from math import comb

import numpy as np
import pytest
from trees.random_trees import N_FEATURES, as_sparse, child_of, random_rows, random_tree

from gradwood.runtime.errors import GradwoodError
from gradwood.trees.predict import shap
from gradwood.trees.predict.forest import Forest
from gradwood.trees.tree import LEAF, NODE, Tree


def expectation(tree, row, known, number=0):
    """The tree's mean output when only the `known` features are read from the row."""
    node = tree.nodes[number]
    if node["left"] == LEAF:
        return tree.values[number].astype(float)
    if node["feature"] in known:
        return expectation(tree, row, known, child_of(tree, number, row))
    return sum(
        expectation(tree, row, known, child) * float(tree.nodes["cover"][child]) / node["cover"]
        for child in (node["left"], node["right"])
    )


def by_definition(tree, row):
    """Shapley values and interactions, by a sum over all coalitions."""
    worth = cache(lambda known: expectation(tree, row, known))

    def weighted_coalitions(*without):
        others = sorted(set(range(N_FEATURES)) - set(without))
        for size in range(len(others) + 1):
            for members in combinations(others, size):
                yield frozenset(members), 1 / ((len(others) + 1) * comb(len(others), size))

    single = np.zeros((tree.values.shape[1], N_FEATURES + 1))
    double = np.zeros((*single.shape, N_FEATURES + 1))
    single[:, -1] = worth(frozenset())
    for i in range(N_FEATURES):
        single[:, i] = sum(w * (worth(s | {i}) - worth(s)) for s, w in weighted_coalitions(i))
    for i, j in combinations(range(N_FEATURES), 2):
        double[:, i, j] = double[:, j, i] = sum(
            w / 2 * (worth(s | {i, j}) - worth(s | {i}) - worth(s | {j}) + worth(s))
            for s, w in weighted_coalitions(i, j)
        )
    np.einsum("kii->ki", double)[:] = single - double.sum(2)
    return single, double


@pytest.mark.parametrize(
    ("n_leaves", "width", "chain"), [(1, 1, 0), (2, 1, 0), (20, 1, 0), (12, 2, 0), (31, 1, 1)]
)
def test_exact_values_match_the_definition(n_leaves, width, chain):
    rng = np.random.default_rng(n_leaves)
    tree, x = random_tree(rng, n_leaves, width, chain, shuffle=True), random_rows(rng, 6)
    single, double = zip(*(by_definition(tree, row) for row in x), strict=True)
    forest = Forest([tree], [0], width, N_FEATURES)
    np.testing.assert_allclose(forest.contributions(x), single, atol=2e-7)
    np.testing.assert_allclose(forest.interactions(x), double, atol=2e-7)
    assert len(shap._add_exact.signatures) == 1


def test_approximate_values_follow_the_row_s_path():
    rng = np.random.default_rng(0)
    tree, x = random_tree(rng, 25, width=2), random_rows(rng, 8)
    expected = np.zeros((len(x), 2, N_FEATURES + 1))
    expected[:, :, -1] = expectation(tree, None, ())
    for row, values in zip(x, expected, strict=True):
        node = 0
        while tree.nodes["left"][node] != LEAF:
            child = child_of(tree, node, row)
            change = expectation(tree, row, (), child) - expectation(tree, row, (), node)
            values[:, tree.nodes["feature"][node]] += change
            node = child
    forest = Forest([tree], [0], 2, N_FEATURES)
    np.testing.assert_allclose(forest.contributions(x, approximate=True), expected, atol=2e-7)
    diagonal = expected[..., None] * np.eye(N_FEATURES + 1)
    np.testing.assert_allclose(forest.interactions(x, approximate=True), diagonal, atol=2e-7)


@pytest.mark.parametrize("approximate", [False, True])
def test_values_add_up_to_the_margin_however_they_are_computed(approximate, monkeypatch):
    rng = np.random.default_rng(1)
    trees = [random_tree(rng, n) for n in rng.integers(1, 60, 12)]
    trees[0].nodes["cover"][1:5] = 0  # as after a refresh on rows that never get there
    forest = Forest(trees, np.arange(12) % 3, 3, N_FEATURES + 2, rng.random(12))
    x, margins = random_rows(rng, 101), np.zeros((101, 3), np.float32)
    forest.add_margins(x, margins, 0, 10)
    for explain in forest.contributions, forest.interactions:
        whole = explain(x, 0, 10, 1, approximate)
        np.testing.assert_allclose(whole.reshape(101, 3, -1).sum(2), margins, atol=1e-6)
        np.testing.assert_array_equal(explain(x[40:41], 0, 10, 1, approximate), whole[40:41])
        with monkeypatch.context() as patch:
            patch.setattr(shap, "_LARGEST_JOB", 500)
            for given in np.asfortranarray(x), as_sparse(x):
                np.testing.assert_array_equal(explain(given, 0, 10, 3, approximate), whole)


@pytest.mark.parametrize("depth", [30, 400])
def test_a_deep_conjunction_is_shared_equally(depth):
    nodes = np.zeros(2 * depth + 1, NODE)
    nodes["left"] = LEAF
    splits = nodes[:-1:2]
    splits["left"], splits["right"] = np.arange(1, 2 * depth + 1).reshape(-1, 2).T
    splits["feature"] = np.arange(depth)
    nodes["cover"][::2] = 0.9 ** np.arange(depth + 1)
    nodes["cover"][1::2] = 0.1 * splits["cover"]
    values = np.zeros((len(nodes), 1), np.float32)
    values[-1] = 1
    forest = Forest([Tree(nodes, values, values, np.empty(0, np.int32))], [0], 1, depth)
    found = forest.contributions(np.ones((1, depth), np.float32))
    np.testing.assert_allclose(found[0, 0, :-1], (1 - 0.9**depth) / depth, rtol=1e-5)


def test_a_model_without_covers_is_refused():
    rng = np.random.default_rng(2)
    tree = random_tree(rng, 4)
    tree.nodes["cover"] = 0
    with pytest.raises(GradwoodError, match="cover"):
        Forest([tree], [0], 1, N_FEATURES).contributions(random_rows(rng, 1))
