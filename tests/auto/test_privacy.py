"""Nothing that rests on fewer than three rows is written."""

import json
from collections import Counter

import numpy as np
import pytest

import gradwood as gw

pytestmark = pytest.mark.filterwarnings("ignore::gradwood.DataWarning")


@pytest.fixture(scope="module")
def people():
    rng, n = np.random.default_rng(0), 1500
    surname = [f"Family{it}x" for it in (300 * rng.random(n) ** 3).astype(int)]
    postcode = [f"Post{it}x" for it in (200 * rng.random(n) ** 3).astype(int)]
    weight = 1.0 * (rng.random(n) < 0.8)
    return {"surname": surname, "postcode": postcode, "w": weight, "y": rng.normal(size=n)}


def written(table, folder, **keywords):
    changes = {"rounds": 3, **keywords.pop("set", {})}
    model = gw.fit(
        table, "y", set=changes, out=folder / "m.gw", report=folder / "m.html", **keywords
    )
    encoding = json.loads(model.export(folder / "m.json")[1].read_text())
    return (
        model,
        encoding,
        b"".join(path.read_bytes() for path in folder.iterdir()).decode("latin1"),
    )


@pytest.mark.parametrize("keywords", [{}, {"effort": "fast"}, {"weight": "w"}], ids=str)
def test_no_rare_name_pair_or_mean_is_written(people, tmp_path, keywords):
    model, encoding, text = written(people, tmp_path, **keywords)
    for column in ("surname", "postcode"):
        for name, count in Counter(people[column]).items():
            assert (name in text) == (count >= 3)
    codes = model.transform(people)[:, :2].astype(np.int64) + 1
    codes = codes[people["w"] > 0] if "weight" in keywords else codes
    assert len(encoding["derived"]["levels"]) == 3
    for table in encoding["derived"]["levels"]:
        keys = codes[:, table["features"]] @ [2**25, 1][-len(table["features"]) :]
        assert table["keys"] == sorted(key for key, n in Counter(keys.tolist()).items() if n >= 3)


def test_every_level_can_be_asked_for(people, tmp_path):
    _, encoding, text = written(people, tmp_path, set={"min_level_rows": 1})
    assert all(name in text for name in people["surname"])
    pairs = set(zip(people["surname"], people["postcode"], strict=True))
    assert len(encoding["derived"]["levels"][2]["keys"]) == len(pairs)


def test_a_table_in_which_no_pair_recurs_is_saved(tmp_path):
    rows = np.arange(300)
    table = {"a": rows % 59, "b": rows % 61, "y": np.sin(rows % 59)}
    model, encoding, _ = written(table, tmp_path, categorical=["a", "b"])
    assert encoding["derived"]["levels"][2]["keys"] == []
    np.testing.assert_array_equal(gw.load(tmp_path / "m.gw").predict(table), model.predict(table))


def test_a_warning_about_other_rows_quotes_them_only_aloud(people, tmp_path):
    known = people | {"surname": [f"Family{it % 9}x" for it in range(1500)]}
    others = people | {"surname": [f"Secret, in {it} of them" for it in range(1500)]}
    with pytest.warns(gw.DataWarning, match="such as 'Secret"):
        model, _, text = written(known, tmp_path, valid=others)
    model.evaluate(others, report=tmp_path / "other.html")
    for stored in (text, (tmp_path / "other.html").read_text()):
        assert "unseen in training in 1,500 of" in stored and "Secret" not in stored


def test_a_note_on_a_file_does_not_name_its_partition(tmp_path):
    for name, n_rows in (("Oslo", 30), ("Rome", 30), ("Lonely", 1)):
        (folder := tmp_path / "parts" / f"town={name}").mkdir(parents=True)
        rows = "".join(f"{at % 7},{at / 4}\n" for at in range(n_rows))
        (folder / "0.csv").write_text("Sales by town\n\n" * (n_rows == 1) + f"x,y\n{rows}")
    (tmp_path / "out").mkdir()
    with pytest.warns(gw.DataWarning, match="Lonely"):
        _, _, text = written(tmp_path / "parts", tmp_path / "out")
    assert "0.csv" in text and "Lonely" not in text
