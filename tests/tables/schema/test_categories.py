import json
from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from tables.table_helpers import one_column, score, train

from gradwood.runtime.errors import GradwoodError
from gradwood.tables import (
    Drift,
    Schema,
    infer_schema,
    load,
    open_source,
    read_groups,
    read_sharded,
    read_table,
)
from gradwood.tables.schema import categories
from gradwood.tables.store import spilled_table

NAN = np.nan


def beside(column):
    return {"x": column, "other": np.arange(len(column)) % 2}


def towns(seed, rows=3000, levels=900):
    return [f"t{at}" for at in np.random.default_rng(seed).integers(levels, size=rows)]


def everything_kept(trained):
    described = [column.describe() for column in trained.schema.columns]
    return json.dumps([trained.schema.to_json(), described, trained.notes])


@pytest.mark.parametrize("kind", ["text", "declared", "forced"])
def test_rare_levels_share_the_last_code(kind):
    cells = [*towns(0), None]
    table = beside(pd.Categorical(cells) if kind == "declared" else cells)
    trained = train(table, categorical=["x"] * (kind == "forced"), min_level_rows=3)
    common = sorted(name for name, rows in Counter(cells).items() if rows >= 3)
    feature = trained.schema.features[0]
    assert feature.bucket and feature.categories == (*common, "(rare)")
    codes = {name: at for at, name in enumerate(common)} | {None: NAN}
    assert_array_equal(trained.x[:, 0], [codes.get(cell, len(common)) for cell in cells])
    reopened = Schema.from_json(json.loads(json.dumps(trained.schema.to_json())))
    later = beside(["new", common[1], None, "NA"])
    assert_array_equal(score(reopened, later)[:, 0], [len(common), 1, NAN, NAN])
    assert "in one bucket" in reopened.columns[0].describe() and not trained.notes


def test_too_few_rare_rows_have_no_bucket_and_only_rare_ones_no_column():
    trained = train(beside([*"aaabbb", "Ann", "Bob"]), min_level_rows=3)
    assert not trained.schema.features[0].bucket and "Ann" not in everything_kept(trained)
    assert_array_equal(trained.x[-3:, 0], [1, NAN, NAN])
    assert train(beside([*"aabbc"]), min_level_rows=3).schema.kinds["x"] == "ignored"
    with pytest.raises(GradwoodError, match="'min_level_rows': 1"):
        train({"x": [*"aabbc"]}, categorical=["x"], min_level_rows=3)


@pytest.mark.parametrize("most", [categories.MAX_CATEGORIES, 700])
def test_a_table_in_pieces_has_the_same_rare_levels(most, monkeypatch):
    monkeypatch.setattr(categories, "MAX_CATEGORIES", most)
    table = beside(towns(1))
    whole = train(table, min_level_rows=3)
    assert len(whole.schema.columns[0].categories) == sum(
        rows >= 3 for rows in Counter(table["x"]).values()
    )
    monkeypatch.setattr(load, "_SMALL_CELLS_IN_FEW_ROWS", 0)
    monkeypatch.setattr(load, "_MAX_BATCH_ROWS", 1)
    monkeypatch.setattr(spilled_table, "_PIECE_ROWS", 1)
    with open_source(table) as source:
        pieces = read_sharded(source)
        assert len(list(pieces.pieces("x"))) > 1
        assert infer_schema(pieces)[0] == whole.schema
        assert_array_equal(whole.schema.encode(pieces), whole.x)


@pytest.mark.parametrize(
    "values", [[at * 1.5 for at in range(200)], pd.date_range("2024", periods=200).astype(str)]
)
def test_a_name_among_values_is_missing_and_never_stored(values, tmp_path):
    path = one_column(tmp_path, [*values, "ask Zelda", *["unknown"] * 3])
    trained = train(path, min_level_rows=3)
    assert trained.schema.columns[0].missing_words == ("unknown",)
    assert "Zelda" not in everything_kept(trained) and "line 202" in trained.notes
    assert_array_equal(score(trained.schema, path, drift := Drift()), trained.x)
    assert np.isnan(trained.x[-4:, 0]).all() and "1 of 204 rows" in drift.warnings()[0]


def test_notes_name_the_line_of_a_rare_cell(tmp_path):
    cells = [*(f"Zelda {at}" for at in range(12)), *list(range(30)) * 3]
    trained = train(one_column(tmp_path, cells), min_level_rows=3)
    assert "line 2" in trained.notes and "Zelda" not in everything_kept(trained)


@pytest.mark.parametrize("levels", [500, 900, 2000])
def test_as_many_unseen_levels_as_training_foretold_are_no_surprise(levels):
    schema = train(beside(towns(0, levels=levels)), min_level_rows=3).schema
    for rows in (1, 10, 3000):
        score(schema, beside(towns(1, rows, levels)), drift := Drift())
        assert not drift.warnings()
    score(schema, beside([f"new {name}" for name in towns(1)]), drift := Drift())
    assert "unseen" in drift.warnings()[0]


@pytest.mark.parametrize(
    "column",
    [
        pd.Categorical(["EU", "NA", "null", None]),
        pl.Series(["EU", "NA", "null", None], dtype=pl.Categorical).to_arrow(),
        pa.array(["EU", "NA", "null", None]),
    ],
)
def test_a_declared_na_is_a_value_from_any_later_source(column, tmp_path):
    schema, x, *_ = train(beside(column))
    assert schema.columns[0].categories == ("EU", "NA", "null")
    assert_array_equal(x[:, 0], [0, 1, 2, NAN])
    label = train(beside(column), "x").label
    assert label.classes == ("EU", "NA", "null")
    path = tmp_path / "later.csv"
    path.write_text("x,other\nNA,0\n,1\nN/A,0\nEU,1\n")
    assert_array_equal(score(schema, path)[:, 0], [1, NAN, NAN, 0])
    with open_source(path) as source:
        assert_array_equal(label.encode(read_table(source)), [1, NAN, NAN, 0])
    with open_source(beside(column)) as source:
        assert_array_equal(read_groups(read_table(source), "x"), [0, 1, 2, -1])


def test_na_in_typed_text_with_no_nulls_is_a_value_only_among_codes(tmp_path):
    assert train(beside(["EU", "NA", "APAC"]), "x").label.classes == ("APAC", "EU", "NA")
    assert train(beside(["yes", "NA", "no"]), "x").label.classes == ("no", "yes")
    schema = train(beside(["Na", "NA", "Mg"])).schema
    assert_array_equal(score(schema, beside(pd.Categorical(["NA", "Na"])))[:, 0], [NAN, 1])


def test_a_declaration_in_one_file_holds_for_it_alone(tmp_path):
    pd.DataFrame(beside(pd.Categorical(["eu", "NA"]))).to_parquet(tmp_path / "1.parquet")
    pd.DataFrame(beside(["eu", "NA"])).to_parquet(tmp_path / "2.parquet")
    assert_array_equal(train(tmp_path / "*.parquet").x[:, 0], [1, 0, 1, NAN])


def test_an_ordered_category_is_its_ranks(tmp_path):
    scale = ["none", "mild", "moderate", "severe"]
    column = pd.Categorical(["severe", "none", "mild"] * 3, scale, ordered=True)
    trained = train({"x": column}, min_level_rows=3)
    assert not trained.schema.features[0].categorical
    assert_array_equal(trained.x[:, 0], [3, 0, 1] * 3)
    later = one_column(tmp_path, ["moderate", "Severe", "other", ""])
    assert_array_equal(score(trained.schema, later)[:, 0], [2, 3, NAN, NAN])
    assert train({"x": column}, categorical=["x"]).schema.features[0].categorical


@pytest.mark.parametrize(("length", "first_kept"), [(5, 1), (50, 2)])
def test_an_ordered_list_keeps_no_rare_name(length, first_kept):
    scale = [f"n{at}" for at in range(length, 0, -1)]
    column = pd.Categorical([*scale[2:] * 3, scale[0]], scale, ordered=True)
    trained = train({"x": column}, min_level_rows=3)
    assert trained.schema.columns[0].categories == tuple(scale[first_kept:])
    assert_array_equal(trained.x[:, 0], [*list(range(2, length)) * 3, NAN])


def test_parts_that_declare_some_of_a_scale_agree_on_its_order():
    def chunked(*scales):
        parts = [pa.array(pd.Categorical(scale, scale, ordered=True)) for scale in scales]
        return {"x": pa.chunked_array(parts)}

    assert_array_equal(train(chunked(["S", "L"], ["S", "M", "L"])).x[:, 0], [0, 2, 0, 1, 2])
    assert train(chunked(["S", "L"], ["L", "S"])).schema.features[0].categorical


@pytest.mark.parametrize(
    ("cells", "kept", "codes"),
    [
        (["Oslo", "OSLO", "Oslo", "rome"], ("Oslo", "rome"), [0, 0, 0, 1]),
        (["y", "Y", "N", "y"], ("N", "y"), [1, 1, 0, 1]),
        (["Mr", "Mr.", "Dr"], ("Dr", "Mr"), [1, 1, 0]),
        (["m", "M", "m"], ("M", "m"), [1, 0, 1]),
        (["AA", "Aa", "aa"], ("AA", "Aa", "aa"), [0, 1, 2]),
        (["AABB", "AaBb", "aaBB", "aabb"], ("AABB", "AaBb", "aaBB", "aabb"), [0, 1, 2, 3]),
    ],
)
def test_careless_case_is_one_category_and_a_code_keeps_its_own(cells, kept, codes):
    trained = train(beside(cells))
    assert trained.schema.columns[0].categories == kept and "letter case" in trained.notes
    assert_array_equal(trained.x[:, 0], codes)
    assert len(train(beside(pd.Categorical(cells))).schema.columns[0].categories) == len(set(cells))
