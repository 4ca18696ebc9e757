import datetime
import decimal
import gzip
import json

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from tables.table_helpers import score, train, write

from gradwood.runtime.errors import GradwoodError
from gradwood.tables import open_source, read_table
from gradwood.tables.readers.libsvm import read_libsvm

NAN = np.nan


@pytest.fixture(scope="module")
def frame():
    rng, n = np.random.default_rng(0), 60
    return pd.DataFrame(
        {
            "size": np.where(rng.random(n) < 0.1, NAN, rng.normal(size=n).round(3)),
            'it\'s "n"': pd.array([None, *rng.integers(50, size=n - 1)], "Int64"),
            "town": rng.choice(["Oslo", "收入", "a,b", None], n),
            "zip": rng.choice(["007", "120"], n),
            "member": rng.random(n) < 0.5,
            "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(9999, size=n), "h"),
            "y": rng.integers(3, size=n),
        }
    )


def test_every_format_gives_the_same_schema_and_matrix(frame, tmp_path):
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.set_axis(frame.index[::-1].tolist()).to_parquet(tmp_path / "a.parquet")
    frame.to_excel(tmp_path / "a.xlsx", index=False, startrow=2, startcol=1)
    frame.to_json(tmp_path / "a.jsonl.gz", orient="records", lines=True, date_format="iso")
    frame.to_json(tmp_path / "a.json", orient="records", date_format="iso")
    arrow = pa.Table.from_pandas(frame)
    polars = pl.from_arrow(arrow)
    tables = [arrow, polars, polars.lazy(), frame.astype({"town": "category"})]
    tables += [polars.cast({"town": pl.Categorical}), frame.astype(object)]
    expected = train(frame, "y")
    kinds = ["numeric"] * 2 + ["categorical"] * 3 + ["datetime"]
    assert list(expected.schema.kinds.values()) == kinds
    for data in [*tmp_path.iterdir(), *tables]:
        trained = train(data, "y")
        assert (trained.schema, trained.label) == (expected.schema, expected.label), data
        assert_array_equal(trained.x, expected.x)
        assert_array_equal(score(expected.schema, data, rows=25), expected.x)


def test_what_a_frame_declares_survives_parquet(tmp_path):
    frame = pd.DataFrame(
        {
            "digits": ["10", "2", None, "2"],
            "coded": pd.Categorical([3, 1, 3, None]),
            "gappy": ["1", "?", "3", "4"],
            "charge": ["1.5", " ", "3", "4"],
            "wait": pd.to_timedelta([1, 2, 3, None], "min"),
            "money": [decimal.Decimal("1.25"), None, decimal.Decimal(2), None],
            "zoned": pd.date_range("2024-01-01", periods=4, freq="h", tz="Asia/Tokyo"),
            "day": [datetime.date(2024, 1, 1), datetime.date(2024, 1, 8)] * 2,
            "clock": [datetime.time(9, 30), datetime.time(12)] * 2,
            "nothing": [None] * 4,
        }
    )
    frame.to_parquet(tmp_path / "a.parquet")
    for trained in (train(frame), train(tmp_path / "a.parquet")):
        first = dict(zip((f.name for f in trained.schema.features), trained.x[0], strict=True))
        assert first == {
            "digits": 0,
            "coded": 1,
            "gappy": 1,
            "charge": 1.5,
            "wait": 60,
            "money": 1.25,
            "zoned.elapsed": 0,
            "zoned.hour": 0,
            "clock.hour": 9.5,
            "day.elapsed": 0,
            "day.day": 1,
            "day.day_of_year": 1,
        }


def test_untidy_frames():
    trained = train(pd.DataFrame({0: [1, "2.5", None], 1: pd.cut([1, 5, 9], 2)}))
    assert_array_equal(trained.x, [[1, 0], [2.5, 0], [NAN, 1]])
    with pytest.raises(GradwoodError, match="duplicate"):
        train(pd.DataFrame([[1, 2]], columns=["a", "a"]))
    with pytest.raises(GradwoodError, match="not a table"):
        train(pd.Series([1, 2]))
    with pytest.raises(GradwoodError, match="'x' on row 2 of the table"):
        score(trained.schema, pd.DataFrame({0: [1, "x"], 1: ["a", "b"]}))
    with pytest.raises(GradwoodError, match="lacks the column 'A'"):
        score(train({"a": [1, 2], "A": [3, 4]}).schema, {"a": [1]})


def test_sheets(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    for title, rows in {
        "Sales": [["Report"], [], ["a", "b"], [1, "007"], [], ["NA", 12], [3, "007"]],
        "Next": [["b", "a"], ["007", "many"]],
    }.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path := tmp_path / "a.xlsx")
    trained = train(path)
    assert_array_equal(trained.x, [[1, 0], [NAN, NAN], [NAN, 1], [3, 0]])
    assert "'Sales'" in trained.notes and "--sheet" in trained.notes
    for sheet in ("next", 3):
        with pytest.raises(GradwoodError, match="'many' on row 2 of sheet 'Next'"):
            score(trained.schema, path, sheet=sheet)
    with pytest.raises(GradwoodError, match="Did you mean 'Sales'"):
        train(path, sheet="Sale")


def test_a_sheet_loses_its_units_and_its_footer(tmp_path):
    book = openpyxl.Workbook()
    rows = [[at, at % 3, at / 2] for at in range(12)]
    for row in [
        ["a", "b", "c"],
        ["kg", None, "%"],
        *rows,
        ["Total", 12, 33],
        [],
        ["Source: the ledger"],
    ]:
        book.active.append([None, *row])
    book.save(path := tmp_path / "a.xlsx")
    trained = train(path)
    assert_array_equal(trained.x, rows)
    assert_array_equal(score(trained.schema, path), rows)
    assert "2 rows of totals or footnotes" in trained.notes
    assert "Skipped row 2 of sheet" in trained.notes


@pytest.mark.parametrize("decimal", [None, ","])
def test_a_sheet_keeps_stored_numbers_beside_decimal_commas(decimal, tmp_path):
    book = openpyxl.Workbook()
    for cell in ("a", 1.125, "3,5", 7):
        book.active.append([cell])
    book.save(path := tmp_path / "a.xlsx")
    assert_array_equal(train(path, decimal=decimal).x[:, 0], [1.125, 3.5, 7])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"a": 3', "line 3 is not one whole object"),
        (b'{"a": "\xe9"}', "Line 3 .*encoding="),
        (b'{"a": 3}\r{"a": 5}', "Line 3 .*carriage return"),
        (b'{"A": 3}', "Line 3 .*'A'.*'a' only in letter case"),
    ],
)
def test_json_names_its_faulty_line(line, message, tmp_path):
    with pytest.raises(GradwoodError, match=message):
        train(write(tmp_path, b'{"a": 1}\n{"a": 2}\n' + line + b'\n{"a": 4}\n', "a.jsonl"))


def test_json_dates_are_not_guessed_and_late_keys_are_found(tmp_path):
    lines = [json.dumps({"d": f"0{at % 3 + 1}-04-2024", "n": at % 7}) for at in range(30_000)]
    path = write(tmp_path, "\n".join([*lines, '{"n": 0.5, "late": 1}']), "a.jsonl")
    with pytest.raises(GradwoodError, match="ambiguous"):
        train(path)
    assert_array_equal(train(path, date_order="dmy").x[-1, -2:], [0.5, 1])


def test_damaged_files_are_named(frame, tmp_path):
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_excel(tmp_path / "a.xlsx")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True, date_format="iso")
    for path in list(tmp_path.iterdir()):
        path.write_bytes(path.read_bytes()[:-40])
        with pytest.raises(GradwoodError, match=path.name):
            train(path)


@pytest.mark.parametrize("seed", range(3))
def test_libsvm_matches_what_was_written(seed, tmp_path):
    rng = np.random.default_rng(seed)
    dense = np.where(rng.random((50, 9)) < 0.4, rng.normal(size=(50, 9)), NAN).astype(np.float32)
    dense[0], dense[1] = NAN, 0
    lines = [
        f"{at % 3}:{at + 1} qid:{at // 10} "
        + " ".join(f"{j}:{row[j]}" for j in rng.permutation(9) if not np.isnan(row[j]))
        + " # é 1:2\r\n\n"
        for at, row in enumerate(dense)
    ]
    data = read_libsvm(write(tmp_path, gzip.compress("".join(lines).encode())))
    assert_array_equal(densified(data.cells), dense)
    assert_array_equal(data.cells.columns, np.nonzero(~np.isnan(dense))[1])
    rows = np.arange(50)
    assert_array_equal([data.labels, data.weights, data.queries], [rows % 3, rows + 1, rows // 10])


def densified(cells):
    dense = np.full(cells.shape, NAN, np.float32)
    dense[np.repeat(np.arange(len(dense)), np.diff(cells.starts)), cells.columns] = cells.values
    return dense


def test_libsvm_trains_and_scores_without_labels(tmp_path):
    trained = train(write(tmp_path, "+1 1:1 900000000:2\n-1 3:4\n"), "0")
    assert trained.label.classes == (-1, 1)
    assert list(trained.schema.kinds) == ["f1", "f3", "f900000000"]
    assert_array_equal(densified(trained.x), [[1, NAN, 2], [NAN, 4, NAN]])
    with open_source(write(tmp_path, "1:7 2:8\n3:9\n")) as source:
        table = read_table(source)
        assert_array_equal(densified(trained.schema.encode(table)), [[7, NAN, NAN], [NAN, 9, NAN]])
        second = trained.schema.encode(table.take(np.array([False, True])))
        assert_array_equal(densified(second), [[NAN, 9, NAN]])
        with pytest.raises(GradwoodError, match="needs named columns"):
            train({"a": [1, 2]}).schema.encode(table)


@pytest.mark.parametrize(
    ("line", "message"),
    [("1 2:x", "'2:x'"), ("a 2:1", "'a'"), ("1 -2:1", "'-2:1'"), ("1 2:1 2:3", "2 twice")],
)
def test_broken_libsvm_names_the_line(line, message, tmp_path):
    with pytest.raises(GradwoodError, match=f"Line 3 .*{message}"):
        read_libsvm(write(tmp_path, f"1 1:1\n\n{line}\n"))


def test_published_files_hold_what_their_index_says(shared):
    folder = shared / "data" / "raw"
    for name, facts in json.loads((folder / "index.json").read_text()).items():
        trained = train(folder / name, str(facts["label"]))
        assert (len(trained.y), trained.label.task) == (facts["rows"], facts["task"])
        kinds = trained.schema.kinds
        numeric = {name for name in kinds if kinds[name] == "numeric"}
        expected = kinds if facts["numeric"] == "all" else facts["numeric"]
        assert numeric - set(facts["codes_in_digits"]) == set(expected)


def test_published_codes_and_dates(shared):
    folder = shared / "data" / "tables"
    access = train(folder / "amazon_access.parquet", "target").schema.kinds
    assert set(access.values()) == {"categorical"}
    flights = train(folder / "nyc_flights.parquet", "target").schema.kinds
    kinds = [flights[name] for name in ("year", "tailnum", "time_hour", "flight")]
    assert kinds == ["ignored", "categorical", "datetime", "numeric"]


def test_options_for_another_format_are_mentioned(tmp_path):
    assert "--sheet does not apply" in train(write(tmp_path, "a\n1\n2\n"), sheet="x").notes
    assert "--delimiter does not apply" in train([{"a": 1}, {"a": 2}], delimiter=";").notes


@pytest.mark.parametrize("make", [list, np.array, lambda cells: [1, *cells[1:]]])
def test_a_frame_with_invalid_unicode_is_refused(make):
    with pytest.raises(GradwoodError, match=r"Column 'town' .* not valid Unicode"):
        train({"town": make(["Oslo", "M\udcfcnchen"]), "size": [1, 2]})
