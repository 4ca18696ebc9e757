"""A name that gradwood chose replaces only the same job's own file."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import gradwood as gw
from gradwood.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table("sales.csv")


def write_table(name, n_rows=60, seed=0):
    Path(name).parent.mkdir(exist_ok=True)
    rows = np.random.default_rng(seed).random((n_rows, 3))
    np.savetxt(name, rows, "%.3f", ",", header="x,y,z", comments="")


def run(line, piped=None):
    result = CliRunner().invoke(main, line.split(), piped, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def train(line="sales.csv --target y", piped=None):
    facts = json.loads(run(f"train {line} --set rounds=2 --effort fast --json", piped).stdout)
    return facts["model"], facts["report"]


def test_other_files_are_left_alone_and_the_same_job_replaces_its_own():
    for name in ("sales.gw", "sales-2.html"):
        Path(name).write_text("mine")
    assert train() == ("sales-2.gw", "sales-2-2.html")
    write_table("sales.csv", 90)
    assert train("sales.csv --target y --seed 1") == ("sales-2.gw", "sales-2-2.html")
    assert gw.load("sales-2.gw").inspect()["rows"] == 90
    assert Path("sales.gw").read_text() == Path("sales-2.html").read_text() == "mine"


def test_each_target_keeps_its_model_and_report():
    for _ in range(2):
        assert train() == ("sales.gw", "sales.html")
        assert train("sales.csv --target z") == ("sales-2.gw", "sales-2.html")
    assert "sales.gw is not this job's" in run("train sales.csv --target z --set rounds=1").stderr
    os.rename("sales.gw", "kept.gw")
    assert train("sales.csv --target x") == ("sales.gw", "sales-3.html")


@pytest.fixture(params=["with attributes", "without"])
def any_system(request, monkeypatch):
    for name in ("getxattr", "setxattr") if request.param == "without" else ():
        monkeypatch.delattr(os, name, raising=False)


def test_a_name_that_only_looks_like_a_stand_in_is_left_alone(any_system):
    train("sales.csv --target y --out sales-2024.gw")
    assert train()[0] == "sales.gw"
    os.rename("sales.gw", "sales-3.gw")
    assert train("sales.csv --target z")[0] == "sales.gw"
    write_table("sales-2.csv", seed=1)
    assert train("sales-2.csv --target y")[0] == "sales-2.gw"
    os.rename("sales-3.gw", "sales-5.gw")
    assert train()[0] == "sales-3.gw"


def test_each_sheet_is_a_table_of_its_own(any_system):
    pd = pytest.importorskip("pandas")
    pytest.importorskip("openpyxl")
    table = pd.read_csv("sales.csv")
    with pd.ExcelWriter("book.xlsx") as book:
        table.to_excel(book, sheet_name="north", index=False)
        (2 * table).to_excel(book, sheet_name="south", index=False)
    names = [train(f"book.xlsx --sheet {it} --target y")[0] for it in ("north", "south", "north")]
    assert names == ["book.gw", "book-2.gw", "book.gw"]


def test_another_table_on_standard_input_is_another_job(any_system):
    def piped(seed):
        write_table("piped.csv", seed=seed)
        return train("- --target y", Path("piped.csv").read_bytes())[0]

    assert [piped(0), piped(1), piped(0)] == ["model.gw", "model-2.gw", "model.gw"]


def test_default_names_give_way_to_folders():
    for name in ("sales.gw", "sales-2.html", "sales-2.gw.ckpt"):
        os.mkdir(name)
    for _ in range(2):
        assert train("sales.csv --target y --checkpoint-every 0") == (
            "sales-2.gw",
            "sales-2-2.html",
        )


def test_an_export_leaves_that_of_a_like_model_alone():
    Path("sales.json").write_text("[]")
    train()
    train("sales.csv --target y --seed 1 --out sales-2.gw")
    assert "Wrote sales-2.json and" in run("export sales-2.gw --format xgboost").stderr
    assert "Wrote sales-3.json and" in run("export sales.gw --format xgboost").stderr


def test_a_table_of_the_same_name_elsewhere_is_another_job(any_system):
    write_table("south/sales.csv", seed=1)
    for _ in range(2):
        assert train()[0] == "sales.gw"
        assert train("south/sales.csv --target y")[0] == "sales-2.gw"


def test_a_named_model_is_replaced_with_its_report():
    for target in "yz":
        assert train(f"sales.csv --target {target} --out m.gw") == ("m.gw", "m.html")
    assert "Predicting z" in Path("m.html").read_text()


def test_a_model_that_another_run_wrote_meanwhile_is_kept():
    class Beside(gw.loop.Callback):
        def on_train_begin(self, context):
            gw.fit("sales.csv", "z", set={"rounds": 1}, out="m.gw")

    gw.fit("sales.csv", "y", set={"rounds": 1}, out="m.gw", callbacks=[Beside()])
    assert [gw.load(it).inspect()["target"] for it in ("m.gw", "m-2.gw")] == ["z", "y"]


def test_an_export_replaces_only_its_own_files():
    train()
    for name in ("sales.json", "sales-2.encoding.json"):
        Path(name).write_text("[]")
    for seed in range(2):
        train(f"sales.csv --target y --seed {seed}")
        said = run("export sales.gw --format xgboost").stderr
        assert "Wrote sales-2.json and sales-2.encoding-2.json" in said
    Path("sales-2.json").write_text("[]")
    assert "Wrote sales-3.json and" in run("export sales.gw --format xgboost").stderr
    assert {Path(f"sales{it}.json").read_text() for it in ("", "-2", "-2.encoding")} == {"[]"}


def test_another_models_export_keeps_its_encoding():
    first, second = (gw.fit("sales.csv", target, set={"rounds": 1}) for target in "yz")
    assert first.export("m.ubj")[1] == Path("m.encoding.json")
    assert second.export("m.json")[1] == Path("m.encoding-2.json")
    assert second.export("m.ubj")[1] == Path("m.encoding.json")
