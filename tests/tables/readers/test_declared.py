"""What typed files and partition folders declare, and formats that are only named."""

import datetime
import gzip
import io
import pickle
import sqlite3
import sys
import tarfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from numpy.testing import assert_array_equal
from tables.table_helpers import columns_of, score, train, write

from gradwood.runtime.errors import GradwoodError, MissingExtraError
from gradwood.tables import open_source, read_table
from gradwood.tables.files.find import files_named

GRADES = ["poor", "NA", "fair", "good"]


def read(data):
    with open_source(data) as source:
        table = read_table(source)
        return {name: table.column(name) for name in table.names}


@pytest.mark.parametrize("format", ["parquet", "feather"])
def test_arrow_formats_keep_what_pandas_declares(format, tmp_path):
    frame = pd.DataFrame(
        {
            "grade": pd.Categorical(["good", "poor", "NA", None], GRADES, ordered=True),
            "stars": pd.Categorical([5, 1, 3, 5], ordered=True),
            "seen": pd.date_range("2024-01-01", periods=4, tz="Asia/Tokyo", unit="us"),
            "lat": np.float32([0.1, 0.2, 0.3, 0.4]),
            "wait": pd.to_timedelta([1, 2, 3, 4], "s"),
            **{it: pd.period_range("2023-11-01", periods=4, freq=it) for it in ("Q", "M", "W-WED")},
        },
        index=pd.RangeIndex(10, 18, 2, name="step"),
    )
    small = {"row_group_size" if format == "parquet" else "chunksize": 2}
    getattr(frame, f"to_{format}")(path := tmp_path / "a", **small)
    columns, expected = read(path), pa.Table.from_pandas(frame.reset_index())
    for name in ("seen", "lat", "wait", "step"):
        assert columns[name] == expected[name]
    for name in ("grade", "stars"):
        assert columns[name].to_pylist() == expected[name].to_pylist()
        assert columns[name].type.ordered
        for chunk in columns[name].chunks:
            assert chunk.dictionary.to_pylist() == list(frame[name].cat.categories)
    for name in ("Q", "M", "W-WED"):
        assert columns[name].to_pylist() == list(map(str, frame[name]))


def test_other_writers_and_formats(tmp_path):
    frame = pl.DataFrame({"a": [1.5, 2.5], "b": [3.0, 4.0]})
    frame.write_ipc(tmp_path / "file")
    frame.write_ipc_stream(tmp_path / "stream")
    frame.to_pandas().to_orc(tmp_path / "orc")
    np.save(tmp_path / "matrix", frame.to_numpy())
    np.save(tmp_path / "records", frame.to_numpy(structured=True))
    for path in list(tmp_path.iterdir()):
        assert_array_equal(train(path).x, frame.to_numpy())
        path.write_bytes(path.read_bytes()[:-20])
        with pytest.raises(GradwoodError, match=r"cut.off"):
            train(path)


def test_a_type_that_arrow_lacks_is_not_called_damage(tmp_path):
    pl.DataFrame({"a": pl.Series([1], dtype=pl.Int128)}).write_parquet(tmp_path / "a.parquet")
    with pytest.raises(GradwoodError, match="64-bit"):
        read(tmp_path / "a.parquet")


def test_parts_may_count_time_in_different_units(tmp_path):
    for unit, ticks in (("s", [1, 2]), ("ms", [1500, 4000])):
        pq.write_table(pa.table({"wait": pa.array(ticks, pa.duration(unit))}), tmp_path / unit)
    trained = train([tmp_path / "s", tmp_path / "ms"])
    assert_array_equal(trained.x[:, 0], [1, 2, 1.5, 4])
    assert_array_equal(score(trained.schema, [tmp_path / "s", tmp_path / "ms"]), trained.x)


def test_json_arrays_are_checked_as_lines_are(tmp_path):
    with pytest.raises(GradwoodError, match=r"Record 2 .*'X'.*'x' only in letter case"):
        read(write(tmp_path, '[{"x": 1}, {"X": 2}]'))
    columns, _ = columns_of(write(tmp_path, f'[{{"id": {2**64 + 1}, "x": 1.5}}, {{"id": 7}}]'))
    assert columns == {"id": [str(2**64 + 1), "7"], "x": [1.5, None]}


def test_stata(tmp_path):
    days = pd.to_datetime(["2020-04-01", None, "1959-10-01"])
    frame = pd.DataFrame({"td": days, "tq": days, "tm": days, "tc": days + pd.Timedelta("90s")})
    frame = frame.assign(grade=pd.Categorical(["good", None, "NA"], GRADES), age=[30, 99, 41])
    frame["lat"] = np.float32([0.1, np.nan, 2])
    dates, labels = {it: it for it in ("td", "tq", "tm", "tc")}, {"age": {99: "or more"}}
    for version in (114, 118):
        path = tmp_path / "a.dta"
        frame.to_stata(path, convert_dates=dates, value_labels=labels, version=version)
        columns = read(path)
        for name in dates:
            assert pd.to_datetime(columns[name].to_pandas()).tolist() == frame[name].tolist()
        assert columns["grade"].to_pylist() == ["good", None, "NA"]
        assert columns["grade"].chunk(0).dictionary.to_pylist() == GRADES
        assert columns["age"].to_pylist() == [30, 99, 41]
        assert columns["lat"].type == pa.float32()


def test_spss_and_sas(tmp_path):
    frame = pd.DataFrame({"q": [2, 9, 1], "scale": [1, 3, 5], "day": datetime.date(2020, 1, 2)})
    settings = {
        "variable_value_labels": {"q": {1: "low", 2: "high"}, "scale": {1: "never", 5: "always"}},
        "missing_ranges": {"q": [9]},
        "variable_measure": {"q": "ordinal"},
    }
    pyreadstat.write_sav(frame, path := tmp_path / "a.sav", **settings)
    columns, trained = read(path), train(path)
    assert columns["q"].to_pylist() == ["high", None, "low"] and columns["q"].type.ordered
    pyreadstat.write_sav(frame[::2], path, **settings)  # in which every value has a label
    assert_array_equal(score(trained.schema, path), trained.x[::2])
    pyreadstat.write_xport(frame, tmp_path / "a.xpt")
    assert columns_of(tmp_path / "a.xpt")[0] == frame.to_dict("list")
    pyreadstat.write_por(frame[["q"]], tmp_path / "a.por")
    assert columns_of(tmp_path / "a.por")[0] == {"Q": [2, 9, 1]}
    for path in (tmp_path / "a.sav", tmp_path / "a.xpt"):
        with pytest.raises(GradwoodError, match="cut off"):
            read(write(tmp_path, path.read_bytes()[:-10]))


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(MissingExtraError, match=r"Stata file .* 'stat' extra"):
        read(write(tmp_path, b"<stata_dta>"))


ARFF = """% A comment
@RELATION plants
@attribute 'leaf size' REAL
@attribute state{alive, 'half, dead', NA}
@attribute remark string

@data
1.5, 'half, dead', 'it\\'s'
% another
?,NA,?
{0 2, 2 "x y"}
"""


def test_arff(tmp_path):
    assert columns_of(write(tmp_path, ARFF))[0] == {
        "leaf size": [1.5, None, 2],
        "state": ["half, dead", "NA", "alive"],
        "remark": ["it's", None, "x y"],
    }
    for line in ("1,alive", "1,gone,x", "{3 1}"):
        with pytest.raises(GradwoodError, match="Line 12 of the ARFF file"):
            read(write(tmp_path, ARFF + line))


def test_other_formats_are_named(tmp_path):
    sqlite3.connect(tmp_path / "db").execute("CREATE TABLE t (a)").connection.close()
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w:gz") as archive:
        archive.add(tmp_path / "db", "db")
    for word, content in {
        "pickle": pickle.dumps({"a": [1]}),
        "SQLite": (tmp_path / "db").read_bytes(),
        "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(99),
        "RDS": gzip.compress(b"X\n\0\0\0\x03" + bytes(99)),
        "tar archive": tar.getvalue(),
        "HTML": b"<!DOCTYPE html>\n<p>Not found",
        "binary file": np.random.default_rng(0).bytes(999),
        "second time": gzip.compress(gzip.compress(b"a,b\n")),
    }.items():
        with pytest.raises(GradwoodError, match=word) as caught:
            read(write(tmp_path, content))
        assert "encoding=" not in str(caught.value)


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_partition_folders_are_columns(format, tmp_path):
    import pyarrow.dataset

    table = pa.table(
        {"x": [0.5, 1.5, 2.5, 3.5], "area": ["S/E 1", None, "NA", "S/E 1"], "year": [9, 9, 10, 10]}
    )
    root = tmp_path / "run=1" / "sales"
    settings = {"partitioning": ["area", "year"], "partitioning_flavor": "hive"}
    pyarrow.dataset.write_dataset(table, root, format=format, **settings)
    write(root, "", "_SUCCESS")
    write(root, "About", "README.md")
    files = files_named(root)
    for data in (root, root / "*/*/*", root / "area=*", files):
        columns = read(data)
        columns["x"] = columns["x"].cast(pa.float64())
        assert pa.table(columns).sort_by("x").to_pydict() == table.to_pydict()
    trained = train(root)
    for at, file in enumerate(files):  # its folders then have one value each
        assert_array_equal(score(trained.schema, file), trained.x[at : at + 1])


def test_a_folder_of_separate_tables_is_not_joined(tmp_path):
    for name in ("train.csv", "test.csv"):
        write(tmp_path, "a,b\n1,2\n", name)
    with pytest.raises(GradwoodError, match=r"folder.*\*\.csv"):
        read(tmp_path)
    for at, name in enumerate(("train.csv", "test.csv")):
        (tmp_path / name).rename(tmp_path / f"part-{at}.csv")
    assert len(read(tmp_path)["a"]) == 2


@pytest.mark.parametrize("gap", ["NA", "", '""'])
@pytest.mark.parametrize("end", ["", "  \n"])  # the second needs a regular copy
def test_a_quoted_na_is_a_category_where_quotes_tell_it_from_a_gap(gap, end, tmp_path):
    lines = ['"EU",1.5', f"{gap},2.5", '"NA",3.5', f'"EU",{gap}']
    path = write(tmp_path, '"region","x"\n' + "\n".join(lines * 3) + "\n" + end)
    trained = train(path)
    assert trained.schema.columns[0].categories == ("EU", "NA")
    assert_array_equal(trained.x[:4], [[0, 1.5], [np.nan, 2.5], [1, 3.5], [0, np.nan]])
    assert_array_equal(score(trained.schema, path, rows=2), trained.x)
    only_gaps = write(tmp_path, '"region","x"\n' + "\n".join(lines[:2]), "gaps.csv")
    assert_array_equal(score(trained.schema, only_gaps), trained.x[:2])
    assert_array_equal(train([only_gaps, path]).x, np.vstack([trained.x[:2], trained.x]))


@pytest.mark.parametrize(
    "lines", ['"EU","1.5"\n"NA","2.5"\n"US","3.5"\n', '"EU",1.5\n"NA","NA"\n"US",3.5\n']
)
def test_a_quoted_na_stays_missing_where_quotes_say_nothing(lines, tmp_path):
    schema = train(write(tmp_path, '"region","x"\n' + lines * 3)).schema
    assert schema.columns[0].categories == ("EU", "US")
    assert schema.columns[1].kind == "numeric"


def test_a_partition_value_that_is_not_utf8_is_refused(tmp_path):
    for town in ("M%FCnster", "M%F6nster"):  # with the byte replaced, they would be one value
        (tmp_path / f"town={town}").mkdir()
        write(tmp_path / f"town={town}", "a,b\n1,2\n", "part-0.csv")
    with pytest.raises(GradwoodError, match=r"'M%F.nster' in a folder's name is not UTF-8"):
        columns_of(tmp_path)


def test_a_bug_in_a_reader_is_not_called_damage(tmp_path, monkeypatch):
    def broken(values):
        raise ValueError("a bug")

    pd.DataFrame({"a": [1, 2]}).to_parquet(tmp_path / "t.parquet")
    monkeypatch.setattr("gradwood.tables.readers.arrow.base.standard", broken)
    with pytest.raises(ValueError, match=r"^a bug$"):
        columns_of(tmp_path / "t.parquet")
