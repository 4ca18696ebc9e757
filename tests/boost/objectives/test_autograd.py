import pickle

import numpy as np
import pytest

import gradwood as gw

torch = pytest.importorskip("torch")
functional = torch.nn.functional

RNG = np.random.default_rng(0)
MARGIN = RNG.normal(size=50).astype(np.float32)
LABEL = (RNG.random(50) < 0.4).astype(np.float32)
WEIGHT = RNG.uniform(0.5, 2, 50).astype(np.float32)


def test_logistic_loss_in_each_way_of_calling():
    objective = gw.autograd_objective(torch.nn.BCEWithLogitsLoss(reduction="none"))
    p = 1 / (1 + np.exp(-MARGIN))
    expected = [(p - LABEL) * WEIGHT, p * (1 - p) * WEIGHT]

    with torch.inference_mode():
        found = objective(MARGIN, gw.DMatrix(np.zeros((50, 1)), LABEL, weight=WEIGHT))

    np.testing.assert_allclose(found, expected, rtol=1e-5)
    copy = pickle.loads(pickle.dumps(objective))
    np.testing.assert_array_equal(copy(LABEL, MARGIN, sample_weight=WEIGHT), found)


def test_drives_xgboost_too(xgboost):
    data = xgboost.DMatrix(MARGIN[:, None], LABEL, weight=WEIGHT)
    objective = gw.autograd_objective(lambda margin, label: (margin - label) ** 2 / 2)
    ours, theirs = (xgboost.train({"base_score": 0.5}, data, 3, obj=o) for o in (objective, None))
    np.testing.assert_allclose(ours.predict(data), theirs.predict(data), atol=1e-6)


def test_several_outputs_get_the_diagonal_of_the_hessian():
    margin = np.c_[MARGIN, MARGIN[::-1], WEIGHT]
    objective = gw.autograd_objective(
        lambda margin, label: functional.cross_entropy(margin, label.long(), reduction="none")
    )
    p = np.exp(margin) / np.exp(margin).sum(axis=1, keepdims=True)
    expected = [p - np.eye(3)[LABEL.astype(int)], p * (1 - p)]
    np.testing.assert_allclose(objective(LABEL, margin), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("loss", "hessian"),
    [
        (lambda margin, label: (margin - label).abs(), 1),
        (lambda margin, label: margin, 1),
        (lambda margin, label: margin.cos(), abs(np.cos(MARGIN))),
    ],
)
def test_flat_and_concave_losses_still_step_downhill(loss, hessian):
    np.testing.assert_allclose(gw.autograd_objective(loss)(LABEL, MARGIN)[1], hessian, atol=1e-6)


@pytest.mark.parametrize(
    ("loss", "message"),
    [(functional.mse_loss, "reduction='none'"), (lambda margin, label: label, "from the margin")],
)
def test_a_loss_that_is_not_per_row_is_refused(loss, message):
    with pytest.raises(gw.GradwoodError, match=message):
        gw.autograd_objective(loss)(LABEL, MARGIN)
