import numpy as np
import pytest

from gradwood.report import Effect, Predictions, Report, format_number, render_page
from gradwood.report.diagnostics import effect_figure, prediction_figures, roc_curve
from gradwood.report.figures import Bars, Chart, Series


@pytest.mark.parametrize("seed", range(3))
def test_roc_matches_scikit_learn_with_ties(seed):
    metrics = pytest.importorskip("sklearn.metrics")
    rng = np.random.default_rng(seed)
    positive = rng.random(300) < 0.3
    scores = (positive + rng.normal(size=300)).round(1)
    false, true, _ = metrics.roc_curve(positive, scores, drop_intermediate=False)
    np.testing.assert_allclose(roc_curve(positive, scores), [false, true])


@pytest.mark.parametrize("n_classes", [2, 5, 40])
def test_confusion_matrix_counts_every_row(n_classes):
    rng = np.random.default_rng(0)
    truth, chances = rng.integers(n_classes, size=500), rng.dirichlet(np.ones(n_classes), 500)
    classes = [f"c{index}" for index in range(n_classes)]
    grid = prediction_figures(Predictions(truth, chances, classes))[0]

    def shown(index):
        return classes[index] if classes[index] in grid.labels else "(others)"

    pairs = list(zip(map(shown, truth), map(shown, chances.argmax(axis=1)), strict=True))
    assert grid.counts == [[pairs.count((a, b)) for b in grid.labels] for a in grid.labels]
    assert len(grid.labels) == min(n_classes, 12)


def test_true_probabilities_lie_on_the_diagonal():
    rng = np.random.default_rng(0)
    chance = rng.random(20_000)
    predictions = Predictions(rng.random(20_000) < chance, np.c_[1 - chance, chance], ["no", "yes"])
    line = prediction_figures(predictions)[2].series[0]
    assert len(line.x) == 10
    np.testing.assert_allclose(line.y, line.x, atol=0.04)


def test_a_categorys_effect_is_its_mean_contribution():
    values, contributions = np.array([0, 1, 0, np.nan, np.nan]), np.array([1, -4, 2, 7, 9.0])
    figure = effect_figure(Effect("shade", values, contributions, "raises it", ["red", "blue"]))
    assert figure.bars == [("(missing)", 8), ("red", 1.5), ("blue", -4)]


def test_one_row_and_undefined_values_still_draw():
    page = render_page(
        Report(
            "t",
            "s",
            predictions=Predictions(np.zeros(1), np.array([[1.0, 0.0]]), ["a", "b"]),
            curves={"held-out": [np.nan]},
            importance={"x": 0.0},
            effects=[Effect("x", np.array([np.nan]), np.zeros(1), "raises it")],
        )
    )
    assert page.count("<svg") == 3


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.123456, "0.1235"), (48213.7, "48,214"), (3, "3"), (2e20, "2e+20"), (np.nan, "undefined")],
)
def test_numbers_are_short(value, text):
    assert format_number(value) == text


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-3e-7, 4e-6), (1990, 2024), (-7.3, -7.1)])
def test_a_point_at_a_ticks_value_lies_on_that_tick(low, high):
    def layout(values):
        return Chart("", "", "", "", [Series(values, values, "dots")]).layout()

    ticks = layout([low, high]).y_ticks
    assert 2 <= len(ticks) <= 6
    inside = [(y, float(label)) for y, label in ticks if low <= float(label) <= high]
    points = layout([low, high, np.inf, *(value for _, value in inside)]).marks[0].points
    assert [y for _, y in points[2:]] == pytest.approx([y for y, _ in inside], abs=0.11)
    assert points[0][0] < points[1][0] and points[0][1] > points[1][1]


def test_the_values_of_bars_share_a_decimal_place():
    for values, expected in (
        ([0.6318, 0.07231, -0.0001], ["0.632", "0.072", "0.000"]),
        ([-26657.2, 138.6], ["-26,657", "139"]),
        ([0.0], ["0"]),
    ):
        bars = Bars("", "", [("", value) for value in values])
        assert [bars.written(value) for value in values] == expected
