import datetime
import json

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tables.table_helpers import one_column, score, train, write

from gradwood.runtime.errors import GradwoodError
from gradwood.tables import (
    Drift,
    Schema,
    open_source,
    read_groups,
    read_numbers,
    read_table,
    read_times,
)
from gradwood.tables.values import dates

NAN = np.nan


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "1,234", "12"], [1234.5, 1234, 12]),
        (["1.234,5", "1.234", "0,125"], [1234.5, 1234, 0.125]),
        (["1,234,567", "1,234"], [1234567, 1234]),
        (["12,34,567", "1 234", "1'234.5", "1\u202f234"], [1234567, 1234, 1234.5, 1234]),
        (["$5", "-$6.50", "$-7", "($8.00)", "US$ 9", "10 EUR"], [5, -6.5, -7, -8, 9, 10]),
        (["5,50 €", "−6,25 €", "7-"], [5.5, -6.25, -7]),
        (["$1,234", "$56", "-$7,000"], [1234, 56, -7000]),
        ([" $ 1,234.00 ", " $ -   ", "- €"], [1234, 0, 0]),
        (["50%", "12.5 %", "-1%"], [0.5, 0.125, -0.01]),
        (["1e3", "+2", ".5", "3.", "４２"], [1000, 2, 0.5, 3, 42]),
        (["1.234", "2.345"], [1.234, 2.345]),
        (["1", "-", "#DIV/0!", "None", " ", "2"], [1, NAN, NAN, NAN, NAN, 2]),
    ],
)
def test_numbers_as_people_write_them(cells, expected, tmp_path):
    assert_array_equal(train(one_column(tmp_path, cells)).x[:, 0], np.float32(expected))


@pytest.mark.parametrize("seed", range(4))
def test_formatted_numbers_round_trip(seed, tmp_path):
    rng = np.random.default_rng(seed)
    values = (rng.standard_normal(900) * 10.0 ** rng.integers(0, 7, 900)).round(2)
    cells = [f"{value:,.2f}".removesuffix(".00") for value in values]
    if seed % 2:
        cells = [cell.translate({44: 46, 46: 44}) for cell in cells]
    assert_array_equal(train(one_column(tmp_path, cells)).x[:, 0], np.float32(values))


def test_ambiguous_numbers_ask_and_the_answer_is_saved(tmp_path):
    path = one_column(tmp_path, ["12", "1,234", "2,345"])
    with pytest.raises(GradwoodError, match=r"'x' is ambiguous: '1,234' on line 3.*decimal="):
        train(path)
    for mark, value in ((".", 1234), (",", 1.234)):
        schema = train(path, decimal=mark).schema
        assert score(schema, path)[1, 0] == np.float32(value)
    with pytest.raises(GradwoodError, match="ambiguous"):
        train(one_column(tmp_path, ["1.234", "2.345"], delimiter=";"))
    with pytest.raises(GradwoodError, match=r"'1\.5' on line 2.*decimal=','"):
        train(one_column(tmp_path, ["1.5", "2,5"]), decimal=",")


def test_a_stray_word_among_numbers_is_missing_and_said_so(tmp_path):
    path = one_column(tmp_path, [*range(100, 30, -1), "unknown", "about 5"])
    trained = train(path)
    assert_array_equal(trained.x[-3:, 0], [31, NAN, NAN])
    assert "'about 5', 'unknown' in 2 rows (first on line 72" in trained.notes
    assert_array_equal(score(trained.schema, path), trained.x)
    assert train(one_column(tmp_path, ["1", "2", "3", "4+"] * 9)).schema.kinds["x"] == "categorical"


def test_codes_stay_the_same_category_in_every_file(tmp_path):
    schema = train(one_column(tmp_path, ["007", "7", "A1", "012", "30"])).schema
    assert schema.columns[0].categories == ("007", "012", "30", "7", "A1")
    assert_array_equal(score(schema, one_column(tmp_path, ["007"]))[:, 0], [0])
    assert_array_equal(score(schema, one_column(tmp_path, ["7", "30.0", "12"]))[:, 0], [3, 2, NAN])
    frame = {"x": [7.0, 12.0, NAN, 5.0], "other": ["a"] * 4}
    assert_array_equal(score(schema, frame)[:, 0], [3, 1, NAN, NAN])


def test_categorical_flag_keeps_spelling_and_identifiers(tmp_path):
    trained = train(one_column(tmp_path, ["1.10", "1.1", "2"]), categorical=["X"])
    assert trained.schema.columns[0].categories == ("1.1", "1.10", "2")
    path = one_column(tmp_path, [f"u{at}" for at in range(30)])
    assert train(path, categorical=["x"]).schema.kinds["x"] == "categorical"


def test_spellings_of_one_category(tmp_path):
    trained = train(one_column(tmp_path, ["São Paulo", "Sa\u0303o\xa0Paulo", "Oslo", "None", "aB"]))
    assert trained.schema.columns[0].categories == ("None", "Oslo", "São Paulo", "aB")
    assert_array_equal(score(trained.schema, one_column(tmp_path, ["OSLO", "Ab"]))[:, 0], [1, NAN])
    assert "letter case" in train(one_column(tmp_path, ["Oslo", "OSLO"])).notes


@pytest.mark.parametrize(
    ("known", "later", "codes"),
    [
        (["No", "Yes"], ["YES", "NO", "no", "N"], [1, 0, 0, NAN]),
        (["F", "NY", "Tier 1", "e-mail"], ["f", "ny", "TIER 1", "E-Mail"], [0, 1, 2, 3]),
        (["A", "a", "x7Q"], ["a", "A", "X7q"], [1, 0, NAN]),
        (["00501", "02134", "10001"], ["2134", "501", "10001", "7"], [1, 0, 2, NAN]),
        (["False", "True"], ["1", "0", "2"], [1, 0, NAN]),
        (["False", "True"], ["100%", "True.", "0.0", "01"], [NAN, 1, 0, NAN]),
        (["001", "002", "007"], ["TRUE", "$7", "200%", "07", "7.0"], [NAN, NAN, NAN, NAN, 2]),
    ],
)
def test_a_category_is_found_as_another_program_saved_it(known, later, codes, tmp_path):
    schema = train(one_column(tmp_path, known)).schema
    assert_array_equal(score(schema, one_column(tmp_path, later))[:, 0], codes)


def test_a_column_that_has_become_empty_gets_a_warning():
    schema = train({"n": [1, 2], "word": ["a", "b"], "gaps": [1, None], "late": [1, 2]}).schema
    later = dict.fromkeys(["n", "word", "gaps"], [None] * 30) | {"late": [None] * 29 + [1]}
    score(schema, later, drift := Drift(), rows=10)
    assert [text.partition(",")[0] for text in drift.warnings()] == [
        "Column 'n' is empty in all 30 rows",
        "Column 'word' is empty in all 30 rows",
    ]


def test_an_offset_may_have_one_digit_and_a_span_of_hours_has_none(tmp_path):
    forms = ["2024/03/05 3:15:02 PM GMT+1", "2024/03/06 3:15:02 PM GMT-3:30"]
    column = train(one_column(tmp_path, forms)).schema.columns[0]
    assert column.range_text() == "2024-03-05 15:15:02 to 2024-03-06 15:15:02"
    shifts = ("09:00-17:00", "10:00-16:00")
    assert train(one_column(tmp_path, shifts)).schema.columns[0].categories == shifts


def test_useless_columns_are_left_out_aloud():
    rng = np.random.default_rng(0)
    rows = range(200)
    trained = train(
        {
            "customer": [f"C-{at}" for at in rows],
            "OrderID": rng.permutation(10_000)[:200],
            "row": np.arange(200),
            "account_number": 10**9 + rng.permutation(10**6)[:200],
            "review": [f"it was about {at // 3 * 2 + at % 2} out of ten" for at in rows],
            "custid": 10**9 + rng.permutation(10**6)[:200],
            "Number of visits": 10**5 + rng.permutation(10**5)[:200],
            "amountpaid": 10**5 + rng.permutation(10**5)[:200],
            "same": ["a"] * 200,
            "nothing": [None] * 200,
            "lists": [[at] for at in rows],
            "price": rng.permutation(10_000)[:200],
            "store_id": rng.integers(9, size=200),
            "town": [f"t{at % 90}" for at in rows],
            "flag": ["x", None] * 100,
        }
    )
    kept = [feature.name for feature in trained.schema.features]
    assert kept == ["Number of visits", "amountpaid", "price", "store_id", "town", "flag"]
    assert "'customer', 'OrderID', 'row', 'account_number', 'custid': each is an" in trained.notes
    assert "'review': it is free text" in trained.notes
    with pytest.raises(GradwoodError, match=r"no column to learn from.*'same'"):
        train({"same": [1, 1]})


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y/%m/%d %H:%M:%S.000 UTC",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y, %H:%M",
        "%a, %d %b %Y %H:%M:%S +0000",
        "%B %d, %Y at %I:%M%p",
        "%d-%b-%y %H:%M",
        "%Y%m%dT%H%M%S",
        "%a %b %d %H:%M:%S %Y",
        "%a %b %d %H:%M:%S +0000 %Y",
        "%d-%b-%Y %I.%M.%S.000000 %p",
        "%Y-%m-%d %H:%M:%S EST",
    ],
)
def test_dates_become_their_calendar_parts(pattern, tmp_path):
    start = datetime.datetime(1969, 11, 3)
    minutes = [0, *np.random.default_rng(0).integers(3_000_000, size=80).tolist()]
    moments = [start + datetime.timedelta(minutes=count) for count in minutes]
    trained = train(one_column(tmp_path, [*(m.strftime(pattern) for m in moments), "NA"]))
    expected = [
        (count / 1440, m.month, m.day, m.weekday(), m.timetuple().tm_yday, m.hour + m.minute / 60)
        for count, m in zip(minutes, moments, strict=True)
    ]
    assert trained.schema.kinds["x"] == "datetime"
    assert_allclose(trained.x[:, :6], [*expected, [NAN] * 6], rtol=1e-6)


def test_offsets_times_of_day_and_things_that_only_look_like_dates(tmp_path):
    zoned = ["2023-12-31T23:30:00+02:00", "2023-12-31 23:30", "31 Dec 2023 23:30 -0530", "2024-02"]
    x = train(one_column(tmp_path, zoned)).x
    assert x[0, 0] == x[1, 0] == x[2, 0] == np.float32(23.5 / 24)
    assert_array_equal(train(one_column(tmp_path, ["9:30", "12:15 am"])).x[:, 0], [9.5, 0.25])
    for cells in (["1.2.10", "1.3.11"], ["10-19", "20-29"], ["may", "jun"], ["2011-12", "2012-13"]):
        assert train(one_column(tmp_path, cells)).schema.kinds["x"] == "categorical"


DAYS = np.datetime64("2023-12-01") + np.arange(300)
DAY_DIGITS = [int(str(day).replace("-", "")) for day in DAYS]


@pytest.mark.parametrize("stray", [0, 99999999, 20241399, "unknown"])
@pytest.mark.parametrize("typed", [False, True])
def test_a_stray_cell_among_eight_digit_dates_is_missing_as_among_others(tmp_path, stray, typed):
    def table(cells):
        if typed and stray != "unknown":
            return {"OrderDate": np.array(cells)}
        return one_column(tmp_path, cells, "OrderDate")

    expected = train(one_column(tmp_path, [*map(str, DAYS), "unknown"], "OrderDate")).x[:, :5]
    trained = train(table([*DAY_DIGITS, stray]))

    assert_array_equal(trained.x[:, :5], expected)
    assert_array_equal(score(trained.schema, table([*DAY_DIGITS, stray])), trained.x)
    assert "in 1 row" in trained.notes and "counts as missing" in trained.notes
    assert train(table([*DAY_DIGITS[:3] * 20, stray])).schema.kinds["OrderDate"] == "datetime"


@pytest.mark.parametrize(
    "others", [[0, 99991231] * 20, range(19500000, 19900000, 10000), ["3/4/23"]]
)
def test_eight_digits_stay_numbers_beside_many_strays_or_another_form_of_date(tmp_path, others):
    assert (
        train(one_column(tmp_path, [*DAY_DIGITS, *others], "dob")).schema.kinds["dob"] == "numeric"
    )


def test_eight_digit_dates_may_be_mixed_with_iso_ones(tmp_path):
    mixed = train(one_column(tmp_path, [*DAY_DIGITS[:200], *map(str, DAYS[200:])], "date"))
    assert_array_equal(mixed.x, train(one_column(tmp_path, DAY_DIGITS, "date")).x)


@pytest.mark.parametrize("zeros", [0, 1, 5])
def test_eight_digit_dates_are_the_same_as_pandas_writes_them_beside_a_gap(tmp_path, zeros):
    cells = [*DAY_DIGITS, *[0] * zeros]
    whole = train(one_column(tmp_path, [*cells, "NA"], "date"))
    path = one_column(tmp_path, [*map(float, cells), "NA"], "date")

    assert whole.schema.kinds["date"] == "datetime"
    assert_array_equal(train(path).x, whole.x)
    assert_array_equal(score(train(path).schema, path), whole.x)
    assert_array_equal(score(whole.schema, path), whole.x)


def test_eight_digits_are_dates_if_the_name_says_so(tmp_path):
    days = ["20240131", "20231225", "NA"]
    trained = train(one_column(tmp_path, days, "OrderDate"))
    assert_array_equal(trained.x[:, :3], [[37, 1, 31], [0, 12, 25], [NAN] * 3])
    frame = {"OrderDate": [20240131.0, 20231225.0, NAN], "other": ["a", "b", "a"]}
    assert_array_equal(score(trained.schema, frame), trained.x)
    assert_array_equal(train(frame).x, trained.x)
    assert train(one_column(tmp_path, days)).schema.kinds["x"] == "numeric"
    assert train(one_column(tmp_path, [20240131, 20241399], "day")).schema.kinds["day"] == "numeric"
    with pytest.raises(GradwoodError, match=r"'45123' on line 2 .* format the column as dates"):
        score(trained.schema, one_column(tmp_path, [45123], "OrderDate"))


def test_digits_are_codes_only_if_nothing_forced_them_to_be_text():
    digits = [str(number * 7) for number in range(12)] * 2
    stored = train({"x": digits, "z": np.arange(24.0)})
    assert stored.schema.kinds["x"] == "categorical" and "read as codes" in stored.notes
    prices = [str(number * 7) for number in range(24)]
    assert train({"x": prices, "z": [0.5, 1] * 12}).schema.kinds["x"] == "numeric"
    assert not train({"zip": [cell.rjust(5, "1") for cell in digits], "z": [0.5, 1] * 12}).notes
    for frame in (
        {"x": [*digits[1:], "NA"], "z": np.arange(24.0)},  # as Polars reads a file with NA
        {"x": [f" {cell}" for cell in digits], "z": np.arange(24.0)},
        {"x": digits, "z": ["0.5", "1.5"] * 12},  # as pandas does with dtype=str
    ):
        assert train(frame).schema.kinds["x"] == "numeric"


def test_ranges_read_plainly(tmp_path):
    for cells, phrase in (
        (["9:30", "0:00"], "times of day from 00:00:00 to 09:30:00"),
        ([1 / 3, 12345678], "numbers from 0.333333 to 12345678"),
    ):
        assert train(one_column(tmp_path, cells)).schema.columns[0].describe().startswith(phrase)


def test_ambiguous_dates_ask_and_the_order_is_saved(tmp_path):
    with pytest.raises(GradwoodError, match=r"'03/04/2024' on line 2.*date_order="):
        train(one_column(tmp_path, ["03/04/2024", "05/06/2024"]))
    for schema, month in (
        (train(tmp_path / "data.csv", date_order="dmy").schema, 4),
        (train(one_column(tmp_path, ["03/04/2024", "12/25/2024"])).schema, 3),
    ):
        assert score(schema, one_column(tmp_path, ["03/04/2024"]))[0, 1] == month
    with pytest.raises(
        GradwoodError, match=r"month first.*'25/12/2024' on line 2.*date_order='dmy'"
    ):
        score(schema, one_column(tmp_path, ["25/12/2024"]))
    with pytest.raises(GradwoodError, match="does not fit"):
        train(one_column(tmp_path, ["25/12/2024", "12/25/2024"]))
    with pytest.raises(GradwoodError, match=r"'soon' on line 2 .* not a date"):
        score(schema, one_column(tmp_path, ["soon"]))


def test_a_short_year_that_may_come_first_is_not_taken_for_a_day(tmp_path):
    path = one_column(tmp_path, ["24-03-01", "24-04-17", "24-05-30"])
    with pytest.raises(GradwoodError, match=r"'24-03-01' on line 2 .*date_order='ymd' or dmy"):
        train(path)
    assert_array_equal(train(path, date_order="ymd").x[:, 0], [0, 47, 90])
    path = one_column(tmp_path, ["01-03-24", "17-04-24", "30-05-24"])
    assert_array_equal(train(path).x[:, 0], [0, 47, 90])


def test_values_that_float32_would_merge_stay_apart(tmp_path):
    for values in (1_700_000_000 + np.arange(50) * 3, 48.8566 + np.arange(50) * 1e-7):
        assert (np.diff(train(one_column(tmp_path, values.tolist())).x[:, 0]) > 0).all()
    trained = train({"x": [1, np.inf, -1e300, NAN, 2]})
    largest = np.finfo(np.float32).max
    assert_array_equal(trained.x[:, 0], [1, largest, -largest, NAN, 2])
    assert "infinite" in trained.notes


def test_drift_is_counted_over_batches():
    schema = train({"x": [0, 10], "other": ["a", "b"]}).schema
    drift = Drift()
    score(schema, {"x": [-10, 20, 21, -11, None], "other": ["a", "z", None, "z", "y"]}, drift, 2)
    unseen, far = drift.warnings()
    assert "'z'" in unseen and "3 of 5 rows" in unseen and "(0 to 10) in 2 of 5" in far


def test_schema_survives_json_and_refuses_damage(tmp_path):
    path = write(tmp_path, "d;d.day;c;k\n25.12.2024;1,5%;a;1\n03.01.2025;;b;1\n")
    schema = train(path).schema
    names = [feature.name for feature in schema.features]
    assert len(set(names)) == len(names)
    record = json.loads(json.dumps(schema.to_json(), allow_nan=False))
    assert Schema.from_json(record) == schema
    for damage in ({"parts": ["era"]}, {"kind": "x"}, {"offset": "1"}, {"name": "c"}):
        columns = [record["columns"][0] | damage, *record["columns"][1:]]
        with pytest.raises(GradwoodError, match="damaged"):
            Schema.from_json(record | {"columns": columns})
    columns = [column | {"added_later": [1]} for column in record["columns"]]
    assert Schema.from_json(record | {"columns": columns}) == schema
    with pytest.raises(GradwoodError, match="Upgrade"):
        Schema.from_json(record | {"version": 99})


def test_schema_for_a_model_from_elsewhere():
    schema = Schema.for_features(["b", "a"], {"a": [30, 10]})
    assert_array_equal(
        score(schema, {"A": [10, 30, 5], "B": [1, 2, 3]}), [[1, 1], [2, 0], [3, NAN]]
    )


def test_threads_do_not_change_the_matrix():
    values = np.random.default_rng(0).standard_normal((100_000, 6))
    schema = train(values).schema
    with open_source(values) as source:
        assert_array_equal(schema.encode(read_table(source), threads=3), np.float32(values))


def test_role_columns(tmp_path):
    path = write(tmp_path, "w,t,g\n1.5,1970-01-03,b\n,2 Jan 1970,\n$2,,a\n3,1970-01-01, b\n")
    with open_source(path) as source:
        table = read_table(source)
        assert_array_equal(read_numbers(table, "W"), [1.5, NAN, 2, 3])
        assert_array_equal(read_times(table, "t"), [172_800, 86_400, NAN, 0])
        assert_array_equal(read_times(table, "w"), [1.5, NAN, 2, 3])
        assert_array_equal(read_groups(table, "g"), [0, -1, 1, 0])
        with pytest.raises(GradwoodError, match="'a' on line 4"):
            read_numbers(table.take(np.arange(4) >= 2), "g")


def test_other_columns_settle_an_ambiguous_number_aloud(tmp_path):
    trained = train(write(tmp_path, "a;b\n1.234;0,5\n2.345;1,5\n"))
    assert_array_equal(trained.x, [[1234, 0.5], [2345, 1.5]])
    assert "on line 2" in trained.notes and "--decimal" in trained.notes


def test_a_spreadsheets_days_are_dates_if_the_name_says_so(tmp_path):
    trained = train(one_column(tmp_path, [45651.5, 45000], "Order Date"))
    written = one_column(tmp_path, ["2024-12-25 12:00", "2023-03-15"], "Order Date")
    assert_array_equal(trained.x, train(written).x)
    assert_array_equal(score(trained.schema, written), trained.x)
    assert "count of days: 2023-03-15 to 2024-12-25" in trained.notes
    for name in ("salary", "steps_per_day", "Sales to date"):
        assert not train(one_column(tmp_path, [45651, 45000], name)).notes


def test_bounds_among_measurements_are_their_numbers(tmp_path):
    cells = [*(at / 4 for at in range(30)), *["<0.5", "≥ 9", "8+"] * 3]
    trained = train(one_column(tmp_path, cells))
    assert_array_equal(trained.x[29:33, 0], [7.25, 0.5, 9, 8])
    assert "bounds" in trained.notes


@pytest.mark.parametrize(
    ("text", "hours"),
    [
        ("09:00 GMT-05:00", 14),
        ("09:00 UTC-0500", 14),
        ("09:00 -0500", 14),
        ("1970-01-01 09:00-12:00", 21),
        ("1970-01-01T15:00+14", 1),
        ("1970-01-25", 576),
        ("09:00-11:00", NAN),
        ("09:00:00-17:00", NAN),
        ("1970-01-01 09:00-17:00", NAN),
        ("1 Jan 1970 09:00-17:00", NAN),
        ("1970-01-01 10:00:00 +99:99", NAN),
    ],
)
def test_only_what_can_be_a_zone_is_an_offset(text, hours):
    assert_array_equal(dates.parse(pa.array([text]), ("dmy",)).seconds["dmy"], [hours * 3600])
