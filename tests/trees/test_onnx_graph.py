"""`make test-older` also runs this on onnxruntime 1.22, which misreads chains of BRANCH_EQ."""

import numpy as np
import pytest
from trees.random_trees import N_FEATURES, random_rows, random_tree

from gradwood.auto.model.exports.onnx import to_onnx
from gradwood.boost.model.model import BoostedModel, FeatureInfo
from gradwood.boost.model.tree_ensemble import TreeEnsemble


def test_categorical_splits_in_the_installed_runtime():
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    rng = np.random.default_rng(0)
    trees = [random_tree(rng, n_leaves) for n_leaves in (30, 1, 12, 20)]
    body = TreeEnsemble(trees, [0] * 4, [0, 1, 2, 3, 4])
    model = BoostedModel(body, features=FeatureInfo(N_FEATURES))
    x, expected = random_rows(rng, 500), np.zeros((500, 1), np.float32)
    body.scorer(1, N_FEATURES).add_margins(x, expected)
    content = to_onnx(model, "identity", np.zeros(1))
    onnx.checker.check_model(content, full_check=True)
    (found,) = runtime.InferenceSession(content).run(["margin"], {"features": x})
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert b"BRANCH_EQ" not in content
