import csv
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import gradwood as gw
from gradwood.cli import main

PENGUINS = Path(__file__).parents[2] / "examples" / "penguins.csv"
QUICK = "--no-report --set rounds=10 --set eta=0.3"


def run(line, *more, succeeds=True, **keywords):
    result = CliRunner().invoke(
        main, [*line.split(), *map(str, more)], catch_exceptions=False, **keywords
    )
    assert (result.exit_code == 0) == succeeds, result.output
    return result


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "penguins.gw"
    gw.fit(PENGUINS, "species", set={"rounds": 20, "eta": 0.3}, out=path)
    return path


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, trained):
    monkeypatch.chdir(tmp_path)
    shutil.copy(PENGUINS, tmp_path)
    shutil.copy(trained, tmp_path)
    return tmp_path


def test_train_writes_a_model_and_a_report_and_one_json_object():
    Path("penguins.gw").unlink()
    result = run("train penguins.csv --target Species --drop year --json")
    facts = json.loads(result.stdout)
    assert (facts["task"], facts["rows"]) == ("multiclass", 344)
    assert facts["columns"]["island"] == "categorical"
    assert facts["columns"]["body_mass_g"] == "numeric"
    assert facts["columns"]["year"] == "ignored"
    assert facts["score"] < facts["constant_score"] / 4
    assert gw.load("penguins.gw").classes == ["Adelie", "Chinstrap", "Gentoo"]
    page = Path("penguins.html").read_text(encoding="utf-8")
    assert "gradwood train penguins.csv --target Species --drop year --json" in page


def test_train_reads_standard_input_and_prints_its_score(folder):
    result = run(f"train - --target sex {QUICK}", input=PENGUINS.read_bytes())
    assert "constant guess" in result.stdout
    assert "Dropped 11 rows" in result.stderr
    assert {path.name for path in folder.iterdir()} == {"model.gw", "penguins.csv", "penguins.gw"}


def test_predict_writes_each_row_in_order():
    parquet = pytest.importorskip("pyarrow.parquet")
    rows = rows_of(run("predict penguins.gw penguins.csv --keep species").stdout)
    assert list(rows[0])[:3] == ["species", "prediction", "probability_Adelie"]
    assert [row["species"] for row in rows] == [r["species"] for r in rows_of(PENGUINS.read_text())]
    assert np.mean([row["species"] == row["prediction"] for row in rows]) > 0.95
    assert "Wrote scores" in run("predict penguins.gw penguins.csv --out scores.parquet").stderr
    stored = parquet.read_table("scores.parquet")
    assert stored["prediction"].to_pylist() == [row["prediction"] for row in rows]
    np.testing.assert_allclose(
        stored["probability_Gentoo"], [float(row["probability_Gentoo"]) for row in rows], rtol=1e-6
    )


def test_evaluate_explain_inspect_and_export():
    facts = json.loads(run("evaluate penguins.gw penguins.csv --json --metric auc").stdout)
    assert (facts["rows"], facts["metric"]) == (344, "auc")
    assert "constant guess" in run("evaluate penguins.gw penguins.csv").stdout
    rows = rows_of(run("explain penguins.gw penguins.csv --output Gentoo").stdout)
    assert list(rows[0])[:4] == ["prediction", "explained", "baseline", "island"]
    assert {row["explained"] for row in rows} == {"Gentoo"}
    assert "bill_length_mm" in run("inspect penguins.gw").stdout
    run("export penguins.gw --format xgboost")
    assert json.loads(Path("penguins.encoding.json").read_text())["features"][0] == "island"
    assert json.loads(run("inspect penguins.json --json").stdout)["task"] == "multiclass"
    assert "XGBoost" in run("inspect penguins.json").stdout


def test_a_spreadsheet_would_not_run_our_output():
    with open("odd.csv", "w", newline="", encoding="utf-8") as stream:
        rows = [[row % 7 - 3, row % 5, "=1+1" if row % 7 < 3 else "-1"] for row in range(200)]
        csv.writer(stream).writerows([["=cmd", "收入\x1b[2J", 'a"b'], *rows])
    run(f'train odd.csv --target a"b {QUICK}')
    result = run("predict odd.gw odd.csv")
    assert {row["prediction"] for row in rows_of(result.stdout)} == {"'=1+1", "-1"}
    assert "--raw" in result.stderr
    assert rows_of(run("predict odd.gw odd.csv --raw").stdout)[0]["prediction"] == "=1+1"
    assert "'=cmd" in rows_of(run("explain odd.gw odd.csv").stdout)[0]
    assert "收入\\x1b[2J" in run("inspect odd.gw").stdout


def test_a_value_may_begin_with_a_dash():
    Path("signs.csv").write_text("x,y\n" + "1,1\n2,-1\n" * 20)
    result = run(f"train signs.csv --target y --positive -1 --json {QUICK}")
    assert json.loads(result.stdout)["positive"] == -1


def test_an_empty_name_for_the_data_is_refused():
    assert "Error: " in run("predict penguins.gw", "", succeeds=False).stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train absent.csv --target species --out penguins.gw", "absent.csv"),
        ("train empty.csv --target species --out penguins.gw", "empty"),
        ("train penguins.csv --target spcies", "'species'"),
        ("train penguins.csv", "--target"),
        ("train penguins.csv --target species --out", "'--out' requires an argument"),
        ("predict penguins.gw penguins.csv --keep", "'--keep' requires an argument"),
        ("train alike.csv --target y --out penguins.gw", "one value"),
        ("train penguins.csv --target species --set max_dept=3", "'max_depth'"),
        ("train penguins.csv --target species --set subsample=2", "subsample"),
        ("train penguins.csv --target species --set eta", "KEY=VALUE"),
        ("train penguins.csv --target species --threads x", "--threads"),
        ("train penguins.csv --target species --out penguins.csv", "would hold the model"),
        ("train penguins.csv --target species --out m.json", "promises another format"),
        ("train penguins.csv --target species --out m.html", "--report names the report"),
        ("train penguins.csv --target species --report alike.csv", "would hold the report"),
        ("train penguins.csv --target species --checkpoint alike.csv", "hold the checkpoint"),
        ("evaluate penguins.gw penguins.csv --report alike.csv", "would hold the report"),
        ("export penguins.gw --format xgboost --out penguins.csv", "End it in .json or .ubj"),
        ("train penguins.csv --target species --report penguins.gw", "would replace"),
        ("train penguins.csv --target species --report absent/report.html", "no folder"),
        ("train penguins.csv --target species --drop sex,year", "--drop sex --drop year"),
        ("predict penguins.gw alike.csv --out scores.csv", "island"),
        ("predict penguins.gw penguins.csv --out penguins.csv", "would replace"),
        ("predict penguins.gw penguins.csv --out penguins.gw", "would replace"),
        ("predict cut.gw penguins.csv", "cut off"),
        ("predict absent.gw penguins.csv", "absent.gw"),
        ("predict penguins.csv penguins.gw", "penguins.csv"),
        ("evaluate penguins.gw alike.csv", "species"),
        ("explain penguins.gw penguins.csv --output Gento", "'Gentoo'"),
        ("export penguins.gw --format onnx --out model.json", ".onnx"),
        ("export penguins.gw", "--format"),
        ("predict penguins.gw peng*.csv --out penguins.csv", "would replace"),
        ("evaluate penguins.gw ~/penguins.csv --report penguins.csv", "would replace"),
        ("predict penguins.gw penguins.csv --out new/", "it is a folder"),
        ("predict penguins.gw penguins.csv --out other.gw", "CSV or Parquet"),
        ("predict penguins.gw penguins.csv --out scores.parquet.gz", "CSV or Parquet"),
        ("predict penguins.gw penguins.csv scores.csv", "give --out scores.csv"),
        ("evaluate penguins.gw penguins.csv --report -", "Name a file"),
        ("export penguins.gw --format xgboost --out -", "Name a file"),
    ],
)
def test_bad_input_takes_one_line_and_changes_no_file(folder, line, message, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    Path("empty.csv").touch()
    Path("alike.csv").write_text("x,y\n1,a\n2,a\n3,a\n")
    Path("cut.gw").write_bytes(Path("penguins.gw").read_bytes()[:2000])
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = run(line, succeeds=False)
    (error,) = [text for text in result.stderr.splitlines() if "Compiling" not in text]
    assert error.startswith("Error: ")
    assert message in error
    assert result.stdout == ""
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_every_raw_file_trains_and_predicts(shared):
    folder = shared / "data" / "raw"
    for name, truth in json.loads((folder / "index.json").read_text()).items():
        result = run(f"train {QUICK} --json --out m.gw --target", truth["label"], folder / name)
        facts = json.loads(result.stdout)
        numeric = {column for column, kind in facts["columns"].items() if kind == "numeric"}
        assert (facts["task"], facts["rows"]) == (truth["task"], truth["rows"])
        if truth["numeric"] != "all":
            assert numeric - set(truth["codes_in_digits"]) == set(truth["numeric"])
        assert len(rows_of(run("predict m.gw", folder / name).stdout)) == truth["rows"]


def test_every_public_table_trains_and_predicts(shared):
    parquet = pytest.importorskip("pyarrow.parquet")
    folder = shared / "data" / "tables"
    for name, truth in json.loads((folder / "index.json").read_text()).items():
        if truth["task"] in ("binary", "multiclass", "regression"):
            table = parquet.read_table(folder / f"{name}.parquet")
            parquet.write_table(
                table.take(np.arange(0, len(table), len(table) // 1000)), "t.parquet"
            )
            result = run(f"train t.parquet --target target --task {truth['task']} {QUICK} --json")
            run("predict t.gw t.parquet --out scores.parquet")
            assert (
                parquet.read_table("scores.parquet").num_rows == json.loads(result.stdout)["rows"]
            )


@pytest.mark.slow
def test_after_warmup_a_run_compiles_nothing():
    assert "ready" in run("warmup").stderr
    for line in (
        "train penguins.csv --target sex",
        "predict penguins.gw penguins.csv",
        "explain penguins.gw penguins.csv",
    ):
        assert "Compiling" not in run(line).stderr


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "gradwood", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--target" in result.stdout
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"numpy", "numba", "pyarrow", "duckdb", "matplotlib", "rich", "torch"}


def test_compiling_is_announced_once(monkeypatch, tmp_path):
    import click

    from gradwood.cli.console import Command
    from gradwood.runtime.kernels import jit, store

    monkeypatch.setattr(jit, "STORE", store.Store())
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))

    @click.command(cls=Command)
    def compile_two():
        assert jit.kernel(lambda: 1)() + jit.kernel(lambda: 2)() == 3

    assert CliRunner().invoke(compile_two).stderr.count("Compiling") == 1


def test_effort_time_limit_and_interval_reach_the_model():
    Path("penguins.gw").unlink()
    line = f"train penguins.csv --target body_mass_g --effort fast --time-limit 900 --json {QUICK}"
    assert json.loads(run(line).stdout)["parameters"]["folds"] == 1
    rows = rows_of(run("predict penguins.gw penguins.csv --interval 0.9").stdout)
    assert all(float(it["lower"]) < float(it["prediction"]) < float(it["upper"]) for it in rows)
    hurried = run(line.replace("900", "0.001"))
    assert json.loads(hurried.stdout)["rounds"] == 1
    assert (
        "between 0 and 1"
        in run("predict penguins.gw penguins.csv --interval 90", succeeds=False).stderr
    )


@pytest.mark.parametrize(
    ("line", "content", "message"),
    [
        ("predict --no-header", "Dream,39.1\n", "2 columns and no names.* 7 in order .* all 8"),
        ("predict", '{"island":{"0":"Dream"},"sex":{"0":"male"}}', 'orient="records"'),
        ("predict", '{"rows":[{"island":"Dream"}]}', "one object for each row"),
        ("predict", '{\n "island": "Dream"\n}', "line 1 .* in one array"),
        ("evaluate", PENGUINS.read_text().replace("\n", "\nx"), "it saw 'Adelie', 'Chinstrap'"),
    ],
    ids=range(5),
)
def test_a_table_of_the_wrong_shape_is_told_the_right_one(line, content, message):
    Path("rows").write_text(content.removesuffix("x"))
    assert re.search(message, run(line, "penguins.gw", "rows", succeeds=False).stderr)
