import csv
import gzip
import io
import os
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gradwood.runtime.errors import GradwoodError
from gradwood.tables import ResultWriter

FORMULAS = ["=1+1", "+cmd|x!A0", "-2+3", "@SUM(A1)", " =1", "\t=1", '=A1&"x,y"', "-A1", "-2-3"]
HARMLESS = ["-1", "+1", "-1.5e-3", "-5%", "-", "<script>", 'a"b', "收入", "a\nb", "a;=1", ""]
HARMLESS += ["-Ab3x", "-Ab-3x_", "@alice", "+44 20 7946 0958", "-5 kg", "-1 days +23:58:30"]


def read(text, delimiter=","):
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))


def test_formulas_are_escaped_aloud_and_numbers_are_not(capsys):
    with ResultWriter() as out:
        out.write({"=name": np.array(FORMULAS)})
        out.write({"=name": pa.chunked_array([HARMLESS, [None]])})
    text = capsys.readouterr().out
    expected = ["'" + cell for cell in ["=name", *FORMULAS]] + HARMLESS + [""]
    assert read(text) == [[cell] for cell in expected]
    assert '"a;=1"' in text
    assert "10 cells" in out.notes[0] and "--raw" in out.notes[0]


def test_raw_changes_nothing(tmp_path):
    with ResultWriter(tmp_path / "a.tsv.gz", raw=True) as out:
        out.write({"a": FORMULAS, "b": np.arange(-7, 2)})
    rows = read(gzip.decompress((tmp_path / "a.tsv.gz").read_bytes()).decode(), "\t")
    assert rows[1:] == [[cell, str(at - 7)] for at, cell in enumerate(FORMULAS)]
    assert not out.notes


def test_floats_round_trip_and_parquet_is_not_escaped(tmp_path):
    values = np.random.default_rng(0).standard_normal((900, 2)).astype(np.float32)
    for name in ("a.csv", "a.parquet"):
        with ResultWriter(tmp_path / name) as out:
            for batch in np.split(values, 100):
                out.write({"p": batch[:, 0], "label": FORMULAS})
    rows = read((tmp_path / "a.csv").read_text())
    np.testing.assert_array_equal(np.float32([row[0] for row in rows[1:]]), values[:, 0])
    saved = pq.read_table(tmp_path / "a.parquet").to_pydict()
    assert saved == {"p": values[:, 0].tolist(), "label": FORMULAS * 100}


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_failure_leaves_the_old_file(name, tmp_path):
    (tmp_path / name).write_text("old")
    with pytest.raises(KeyError), ResultWriter(tmp_path / name) as out:
        out.write({"a": [1]})
        raise KeyError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_formats_that_are_not_written_are_refused(tmp_path):
    with pytest.raises(GradwoodError, match="CSV or Parquet"):
        ResultWriter(tmp_path / "a.xlsx")


@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
def test_durations_and_long_ids_are_written_as_they_came(unit, tmp_path):
    waits = pa.array([90, -90, None, 86_400_000_123], pa.duration(unit))[: 3 + (unit != "s")]
    ids = [1234567890123456.0, 12345678901.0, 0.5, None][: len(waits)]
    with ResultWriter(tmp_path / "a.csv") as out:
        out.write({"wait": waits, "id": ids})
    written, digits = zip(*read((tmp_path / "a.csv").read_text())[1:], strict=True)
    assert list(written) == ["" if pd.isna(it) else str(it) for it in waits.to_pandas()]
    assert digits[:3] == ("1234567890123456", "12345678901", "0.5")


def test_a_closed_standard_output_is_named(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    with pytest.raises(GradwoodError, match="Standard output is closed"):
        ResultWriter("-")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("n_rows", [1, 10_000])
def test_a_full_disk_names_the_output(n_rows):
    with pytest.raises(OSError, match="/dev/full"), ResultWriter("/dev/full") as out:
        out.write({"a": np.arange(n_rows)})
