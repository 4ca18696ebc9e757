"""Units, durations, percent signs and sentinels."""

import datetime
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from tables.table_helpers import one_column, score, train

from gradwood.runtime.errors import GradwoodError
from gradwood.tables import Drift, Schema

NAN = np.nan


def reopened(trained):
    return Schema.from_json(json.loads(json.dumps(trained.schema.to_json())))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["12.5 kg", "3 KG", "-", "0", "7kg"], [12.5, 3, NAN, 0, 7]),
        (["3km", "12km"], [3, 12]),
        (["20 °C", "−4,5\xa0°C"], [20, -4.5]),
        (["1,200.5 sq ft", "950 sq ft"], [1200.5, 950]),
        (["80 km/h", "1e2 km/h"], [80, 100]),
        (["45 m²", "60m²"], [45, 60]),
        (["1 month", "36 months"], [1, 36]),
        (["$5k", "$7.5k"], [5, 7.5]),
    ],
)
def test_numbers_in_one_unit(cells, expected):
    trained = train({"x": cells})
    assert_array_equal(trained.x[:, 0], expected)
    assert_array_equal(score(reopened(trained), {"x": cells}), trained.x)


@pytest.mark.parametrize("name", ["order", "case", "id"])
def test_quantities_that_repeat_are_no_identifier(name):
    trained = train({name: [f"{1 + row % 30} kg" for row in range(90)], "x": [0, 1] * 45})
    assert trained.schema.kinds[name] == "numeric"


@pytest.mark.parametrize(
    "cells",
    [
        ["12A", "3B"],
        ["12A", "14A"],
        ["3G", "4G", "5G"],
        ["4th", "5th"],
        ["5 kg", "300 g"],
        ["5 mW", "7 MW"],
        ["12k", "300k", "900"],
        ["007 st", "012 st"],
    ],
)
def test_codes_and_mixed_units_stay_text(cells):
    assert train({"x": cells}).schema.kinds["x"] == "categorical"


def test_several_units_get_a_note(tmp_path):
    cells = [*(f"{at} kg" for at in range(20)), "5 lb"]
    assert "several units (see line 22" in train(one_column(tmp_path, cells)).notes


@pytest.mark.parametrize(
    ("cells", "same", "other"),
    [(["5 lbs", "7 lbs"], "1 LB", "1 kg"), (["$5", "$7"], "1 USD", "1 €")],
)
def test_another_unit_is_refused(cells, same, other, tmp_path):
    schema = reopened(train(one_column(tmp_path, cells)))
    assert_array_equal(score(schema, one_column(tmp_path, [same, 2]))[:, 0], [1, 2])
    with pytest.raises(GradwoodError, match=r"Column 'x' has .* on line 3 .* Convert"):
        score(schema, one_column(tmp_path, [same, other]))


def clock(seconds):
    whole = abs(seconds)
    return f"{'-' * (seconds < 0)}{whole // 3600}:{whole // 60 % 60:02}:{whole % 60:02}"


@pytest.mark.parametrize(
    "spell",
    [
        lambda seconds: str(pd.Timedelta(seconds=seconds)),
        lambda seconds: pd.Timedelta(seconds=seconds).isoformat(),
        lambda seconds: str(datetime.timedelta(seconds=seconds)),
        clock,
        lambda seconds: "{}h {}m {}s".format(*clock(seconds).split(":")),
        lambda seconds: "{} hours, {} min and {} secs".format(*clock(seconds).split(":")),
    ],
)
def test_durations_equal_the_frames(spell, tmp_path):
    seconds = [-3700, 0, 59, 5400, 86_400, 94_500, 1_000_000]
    frame = {"x": pd.to_timedelta([*seconds, None], "s"), "other": [*"abababab"]}
    path = one_column(tmp_path, [*map(spell, seconds), "NaT"])
    for trained in (train(path), train(frame)):
        for data in (path, frame):
            assert_array_equal(score(reopened(trained), data)[:, 0], [*seconds, NAN])


@pytest.mark.parametrize(
    ("name", "cells", "seconds"),
    [
        ("x", ["3 days", "1 days 01:00:00"], [259_200, 90_000]),
        ("x", ["45m", "2h", "1h 30m", "250ms"], [2700, 7200, 5400, 0.25]),
        ("x", ["PT1H30M", "P1W", "PT0.5S"], [5400, 604_800, 0.5]),
        ("x", ["59:30", "1:02:10"], [3570, 3730]),
        ("hours", ["37:30", "8:15"], [135_000, 29_700]),
        ("duration", ["00:03:20", "01:00:00"], [200, 3600]),
    ],
)
def test_durations_as_people_write_them(name, cells, seconds):
    assert_array_equal(train({name: cells}).x[:, 0], seconds)


def test_one_unit_of_time_stays_the_unit(tmp_path):
    trained = train({"x": ["3 days", "14 days", "1 day"]})
    assert_array_equal(trained.x[:, 0], [3, 14, 1])
    for cells in ([5, 0.5], ["5", "12 hours"], ["5 days", "0 days 12:00:00"]):
        assert_array_equal(score(reopened(trained), {"x": cells})[:, 0], [5, 0.5])
    assert score(trained.schema, {"x": pd.to_timedelta([36], "h")})[0, 0] == 1.5
    for unit, other in (("days", "2 kg"), ("m", "2 h")):
        with pytest.raises(GradwoodError, match="Convert it to that unit"):
            score(train({"x": [f"3 {unit}", f"4 {unit}"]}).schema, {"x": [other]})


@pytest.mark.parametrize("form", ["{}mmHg", "{}y", "{}mo", "${}/hr"])
def test_any_unit_after_many_different_numbers(form):
    assert_array_equal(train({"x": [*map(form.format, range(30, 90))]}).x[:, 0], range(30, 90))


def test_what_is_no_duration(tmp_path):
    for months in (["P1M", "P2M"], ["1d", "2w", "1m", "3m"]):
        assert train(one_column(tmp_path, months)).schema.kinds["x"] == "categorical"
    schema = train(one_column(tmp_path, ["26:15:00", "1:00:00"])).schema
    with pytest.raises(GradwoodError, match=r"'1:30' on line 2 .* not a duration"):
        score(schema, one_column(tmp_path, ["1:30"]))


@pytest.mark.parametrize(
    ("cells", "later", "expected"),
    [
        (["5%", "30%"], ["10"], None),
        (["0%", "100%"], ["50%", "12.5"], None),
        (["0.5%", "2%"], ["0.9"], None),
        (["5%", "30%"], ["0.1", "0", "0.4", "90%"], [0.1, 0, 0.4, 0.9]),
        (["0", "100"], ["10%"], None),
        (["0.5", "1.9"], ["1.2%"], None),
        (["0.05", "0.3"], ["10%", "0%", "45%"], [0.1, 0, 0.45]),
        (["0.8", "1.3"], ["110%"], [1.1]),
    ],
)
def test_percent_signs_cannot_be_lost_or_gained(cells, later, expected, tmp_path):
    schema = reopened(train(one_column(tmp_path, cells)))
    sources = [one_column(tmp_path, later)]
    if not any("%" in cell for cell in later):
        sources.append({"x": list(map(float, later)), "other": ["a"]})
    for data in sources:
        if expected is None:
            with pytest.raises(GradwoodError, match=r"Column 'x' has .* percent signs"):
                score(schema, data)
        else:
            assert_array_equal(score(schema, data, drift := Drift())[:, 0], np.float32(expected))
            assert not any("percent" in warning for warning in drift.warnings())


def test_a_lost_percent_sign_in_training_is_refused(tmp_path):
    with pytest.raises(GradwoodError, match="'12' on line 5"):
        train(one_column(tmp_path, ["5%", "30%", "0", "12"]))
    assert "percent signs" in train({"x": [*map(str, range(40)), "5%"]}).notes


@pytest.mark.parametrize(
    ("values", "odd", "are_missing"),
    [
        (np.linspace(-20, 35, 50), [-999], True),
        (np.linspace(950, 1050, 50), [-9999, 9999, -999], True),
        (np.linspace(0, 1e6, 50), [-999] * 3, True),
        (np.float32([1, 2, 3]), np.float32([-99.9]), True),
        (np.linspace(-990, 2000, 50), [-999] * 9, False),
        (np.linspace(0, 900, 50), [999] * 9, False),
        (np.linspace(990, 992, 50), [999], False),
        ([9, 19, 49], [999], False),
        ([0, 49, 199], [999] * 3, False),
        ([1000, 5000, 10_000], [99_999] * 3, False),
        (np.arange(19, 90), [999], True),
        ([1, 2, 3, 4, 5], [999], True),
        ([1, 2, 3], [-99.900001526], True),  # float32, as pandas writes it in JSON
        ([1, 2, 3], [99], False),
        ([0, 0], [999], False),
    ],
)
def test_sentinels_are_missing_and_true_values_are_not(values, odd, are_missing):
    column = np.append(values, odd)
    trained = train({"x": column})
    assert_array_equal(np.isnan(trained.x[:, 0]), np.isin(column, odd) & are_missing)
    assert ("code for missing" in trained.notes) == are_missing
    later = score(reopened(trained), {"x": list(map(str, odd))}, drift := Drift())
    assert_array_equal(later, trained.x[-len(odd) :])
    assert not drift.warnings()
