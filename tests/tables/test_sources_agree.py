"""The same values give the same matrix, whatever holds them."""

import datetime
import decimal
import zoneinfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from tables.table_helpers import one_column, score, train

from gradwood.runtime import scratch
from gradwood.runtime.errors import GradwoodError
from gradwood.tables import (
    Drift,
    Schema,
    infer_label,
    infer_schema,
    load,
    open_source,
    read_sharded,
    read_table,
    read_times,
)
from gradwood.tables.store import spilled_table

NAN = np.nan


@pytest.mark.parametrize(
    "values",
    [
        np.float32(40.75 + np.arange(60) * 1e-4),
        np.float32(1.7e9 + np.arange(60) * 1000),
        np.float16(np.arange(60) / 7),
        [decimal.Decimal("40750.17") + decimal.Decimal(at) / 10**6 for at in range(60)],
    ],
)
def test_narrow_numbers_score_the_same_from_every_source(values, tmp_path):
    frame = pd.DataFrame({"x": values})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    sources = [frame, tmp_path / "a.csv", tmp_path / "a.parquet"]
    for trained in map(train, sources):
        assert len(np.unique(trained.x)) == 60
        for data in sources:
            assert_array_equal(score(trained.schema, data), trained.x)
    assert_array_equal(score(train(frame).schema, frame.to_dict("records")), train(frame).x)


def test_float32_is_taken_at_its_word_by_a_finer_column():
    trained = train({"x": [40.7501, 40.75020001, 40.7503]})
    assert score(trained.schema, {"x": np.float32([40.7501, 40.7503])}).tolist() == [
        trained.x[0].tolist(),
        trained.x[2].tolist(),
    ]


def test_a_float32_category_is_found_however_it_was_widened(tmp_path):
    stored = np.float32([0.1, 0.7, 1e-5])
    for known in (stored, stored.tolist()):
        trained = train({"x": known}, categorical=["x"])
        for later in (stored, list(stored), stored.tolist(), [0.1, 0.7, 1e-5]):
            assert_array_equal(score(trained.schema, {"x": later}), trained.x)
    schema = train({"x": stored}, categorical=["x"]).schema
    later = one_column(tmp_path, [repr(float(stored[0])), "1e-05", "0.70"])
    assert_array_equal(score(schema, later)[:, 0], [1, 0, NAN])


@pytest.mark.parametrize("known", [[0, 1], [False, True], pd.Categorical([0, 1])])
def test_true_and_false_are_one_and_zero(known, tmp_path):
    schema = train({"x": known}).schema
    for later in (["True", "FALSE", ""], ["1", "0", ""], ["1.0", "0.0", ""]):
        assert_array_equal(score(schema, one_column(tmp_path, later))[:, 0], [1, 0, NAN])
    for later in ([True, False], [1, 0]):
        assert_array_equal(score(schema, {"x": later})[:, 0], [1, 0])


def test_a_named_index_is_a_column_as_in_parquet(tmp_path):
    frame = pd.DataFrame({"x": [0.5, 2, 1], "shop": [*"aba"], "week": [7, 2, 4]})
    indexed = frame.set_index(["shop", "week"])
    indexed.to_parquet(tmp_path / "a.parquet")
    assert train(indexed).schema == train(frame).schema == train(tmp_path / "a.parquet").schema
    assert train(frame.set_index("shop", drop=False)).schema == train(frame).schema
    assert train(frame.iloc[[2, 0, 1]]).schema == train(frame).schema


def test_an_index_that_only_names_the_rows_is_no_column(tmp_path):
    frame = pd.DataFrame({"x": np.arange(500) / 7}).rename_axis("visit")
    for rows in (frame, frame[::2], frame.sample(50, random_state=0), frame.rename(hex)):
        rows.to_parquet(path := tmp_path / "a.parquet")
        for data in (rows, path):
            trained = train(data)
            assert trained.schema.layout == ("x",)
            assert_array_equal(score(trained.schema, rows.to_numpy()), trained.x)
    sample = frame.sample(50, random_state=0).reset_index(names="idx")
    assert train(sample).schema.kinds["idx"] == "ignored"


@pytest.mark.parametrize("frequency", ["Y", "h", "min"])
def test_years_and_short_periods_are_the_same_in_files(frequency, tmp_path):
    frame = pd.DataFrame({"x": pd.period_range("1990", periods=30, freq=frequency)})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv", index=False)
    for name in ("a.parquet", "a.csv"):
        assert_array_equal(train(tmp_path / name).x, train(frame).x)


def test_versions_in_a_csv_are_categories_as_in_a_frame(tmp_path):
    frame = pd.DataFrame({"x": ["3.1", "3.10", "3.9"], "z": [1.5, 2.5, 3.5]})
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    assert train(path).schema == train(frame).schema
    assert_array_equal(train(path).x[:, 0], [0, 1, 2])


def test_a_nameless_index_that_was_saved_is_left_out(tmp_path):
    frame = pd.DataFrame({"x": np.arange(5000) / 7})
    for rows in (frame.sample(50, random_state=0), pd.concat([frame[:30]] * 3)):
        rows.to_csv(path := tmp_path / "a.csv")
        for data in (path, pd.read_csv(path)):
            assert [feature.name for feature in train(data).schema.features] == ["x"]
    frame.sample(50, random_state=0).to_csv(path, header=False)
    assert len(train(path, header=False).schema.features) == 2


def test_wide_integers_and_odd_categories_of_frames():
    wide = pl.DataFrame({"x": [3, None, -5], "y": [2**100, 7, 7]}, dict.fromkeys("xy", pl.Int128))
    for data in (wide, wide.to_dict()):
        assert_array_equal(train(data).x[:, 0], [3, NAN, -5])
    bands = pd.cut([5, 250, NAN, 30], [0, 9, 100, 1000])
    for data in ({"x": bands}, pd.DataFrame({"x": bands})):
        assert_array_equal(train(data).x[:, 0], [0, 2, NAN, 1])
    assert_array_equal(train({"x": ["a", 1, NAN, pd.NA, None]}).x[:, 0], [1, 0, NAN, NAN, NAN])


def test_parts_in_different_units_of_time(tmp_path):
    for unit in ("s", "ns"):
        waits, days = pd.to_timedelta([90, 5], "s"), pd.date_range("2024", periods=2, tz="Japan")
        columns = {"wait": waits.as_unit(unit), "day": days.as_unit(unit)}
        pd.DataFrame(columns).to_parquet(tmp_path / f"{unit}.parquet")
    assert_array_equal(train(tmp_path / "*.parquet").x[:, :2], [[90, 0], [5, 1]] * 2)


@pytest.mark.parametrize("placeholders", [[0], [0] * 300, [-1, 0, 2**32]])
def test_placeholders_do_not_merge_the_other_values(placeholders):
    steps = np.random.default_rng(0).permutation(9000)[:200]
    for values in (1_700_000_000 + steps, 48.85 + steps * 1e-7):
        x = train({"x": np.append(placeholders, values)}).x[len(placeholders) :, 0]
        assert_array_equal(np.argsort(x), np.argsort(steps))
        assert len(np.unique(x)) == 200
    assert not train({"x": np.arange(10**9, 0, -(10**4) - 1)}).schema.columns[0].offset


def across_a_change_of_clocks():
    return pd.date_range("2024-03-08 19:30", periods=12, freq="9h", tz="America/Denver")


def test_zoned_times_keep_their_clock(tmp_path):
    zoned = across_a_change_of_clocks()
    local = zoned.tz_localize(None)
    expected = train({"x": local}).x
    assert_array_equal(expected[:, -1], local.hour + 0.5)
    pd.DataFrame({"x": zoned}).to_csv(iso := tmp_path / "iso.csv", index=False)
    pd.DataFrame({"x": zoned.strftime("%d %b %Y %H:%M %z")}).to_csv(
        mail := tmp_path / "mail.csv", index=False
    )
    sources = [{"x": zoned}, {"x": local}, iso, mail]
    for trained in map(train, sources):
        for data in sources:
            assert_array_equal(score(trained.schema, data), expected)


@pytest.mark.parametrize("zone", ["America/St_Johns", "Asia/Kolkata", "Europe/Oslo"])
def test_utc_moves_to_trainings_offset(zone, tmp_path):
    winter = pd.date_range("2024-01-08 19:30", periods=12, freq="9h", tz=zone)
    trained = train(one_column(tmp_path, [*winter, winter[0] + pd.Timedelta(days=180)]))
    in_utc = winter.tz_convert("UTC")
    for data in ({"x": in_utc, "other": [*"ab"] * 6}, one_column(tmp_path, in_utc)):
        assert_array_equal(score(trained.schema, data, drift := Drift()), trained.x[:12])
        assert "in UTC here" in drift.warnings()[0]


@pytest.mark.parametrize("zone", ["America/Denver", "UTC"])
def test_instants_in_another_zone_move_to_trainings(zone, tmp_path):
    zoned = across_a_change_of_clocks().tz_convert(zone)
    trained = train({"x": zoned})
    schema = Schema.from_json(trained.schema.to_json())
    for other in (zoned.tz_convert("Asia/Kolkata"), zoned.tz_convert("UTC")):
        assert_array_equal(score(schema, {"x": other}), trained.x)
        assert_array_equal(score(schema, one_column(tmp_path, other)), trained.x)


def test_an_unknown_zone_is_named():
    with pytest.raises(GradwoodError, match="'Mars/Gale'"):
        train({"x": pa.array([0, 99_999], pa.timestamp("s", "Mars/Gale"))})


def test_times_are_ordered_by_their_instants(tmp_path):
    zone = zoneinfo.ZoneInfo("Europe/Oslo")
    instants = [1_729_989_900, 1_729_991_700]  # 02:45 and then 02:15, as the clocks go back
    moments = [datetime.datetime.fromtimestamp(instant, zone) for instant in instants]
    for data in ({"x": moments}, one_column(tmp_path, moments)):
        with open_source(data) as source:
            assert read_times(read_table(source), "x").tolist() == instants


@pytest.mark.parametrize(
    ("frequency", "spell"),
    [
        ("Q", str),
        ("Q", lambda period: f"{period.year}-Q{period.quarter}"),
        ("Q", lambda period: f"Q{period.quarter} {period.year}"),
        ("W", str),
        ("W", lambda period: period.start_time.strftime("%G-W%V")),
        ("M", str),
    ],
)
def test_periods_are_the_dates_of_their_starts(frequency, spell, tmp_path):
    periods = pd.period_range("2020-12-01", periods=9, freq=frequency)
    expected = train({"x": periods.start_time}).x
    assert_array_equal(train({"x": periods}).x, expected)
    assert_array_equal(train(one_column(tmp_path, map(spell, periods))).x[:, :-1], expected)


def test_a_schema_of_version_1_keeps_its_own_rules(tmp_path):
    columns = [
        {"name": "at", "kind": "datetime", "parts": ["hour"]},
        {"name": "lat", "kind": "numeric", "low": 40.75, "high": 40.76, "offset": 40.75},
        {"name": "rate", "kind": "numeric", "low": 0.05, "high": 0.3, "percent": True},
        {"name": "half", "kind": "numeric", "low": 0.0, "high": 1.0},
        {"name": "kind", "kind": "categorical", "categories": ["0.1", "NA"]},
    ]
    record = {"version": 1, "columns": columns, "layout": [it["name"] for it in columns]}
    schema = Schema.from_json(record)
    assert schema.to_json() == record
    lat, half = np.float32([40.7501]), np.float16([0.1])
    expected = np.float32([[2.5, float(lat[0]) - 40.75, 10, half[0], NAN]])
    for at, kind in (
        (across_a_change_of_clocks()[:1], pd.Categorical(["NA"])),
        (["2024-03-08 19:30-07:00"], np.float32([0.1]).tolist()),
    ):
        table = {"at": at, "lat": lat, "rate": [10], "half": half, "kind": kind}
        assert_array_equal(score(schema, table, drift := Drift()), expected)
        assert any("percent signs" in warning for warning in drift.warnings())


def test_a_table_in_pieces_is_read_as_a_whole_one(monkeypatch):
    rng, rows = np.random.default_rng(0), 4500
    steps = rng.integers(9000, size=rows)
    late = np.arange(rows) == rows - 1
    times = pd.date_range("2024-03-01", periods=rows, freq="7min", tz="America/Denver")
    table = {
        "mass": np.where(late, "1.200,5 kg", [f"1.{step % 900 + 100} kg" for step in steps]),
        "level": np.where(late, "<0.5", (steps / 8).astype(str)),
        "wait": np.where(late, "26:00:00", [f"{step % 24}:10:00" for step in steps]),
        "seen": np.where(np.arange(rows) < 2100, 0, 1_700_000_000 + steps),
        "depth": np.where(late, -999, steps % 50),
        "at": times.astype(str),
        "grade": pd.Categorical.from_codes(steps % 3, ["low", "NA", "high"], ordered=True),
        "y": np.where(late, "-999", np.where(steps % 50, (steps % 7).astype(str), "...")),
    }
    whole = train(table, "y", min_level_rows=3)
    assert whole.x[0, 0] > 1000 and np.isnan(whole.y[-1])
    monkeypatch.setattr(load, "_SMALL_CELLS_IN_FEW_ROWS", 0)
    monkeypatch.setattr(load, "_MAX_BATCH_ROWS", 1)
    monkeypatch.setattr(spilled_table, "_PIECE_ROWS", 1)
    with open_source(table) as source, scratch.limited(2**16):
        pieces = read_sharded(source)
        (label, said), (schema, notes) = infer_label(pieces, "y"), infer_schema(pieces, ["y"])
        assert (label, schema, " ".join(said + notes)) == (whole.label, whole.schema, whole.notes)
        assert_array_equal(label.encode(pieces), whole.y)
    with open_source(table) as source:
        assert_array_equal(schema.encode(read_sharded(source)), whole.x)
