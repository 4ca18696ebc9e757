"""Which rows of a file are records."""

import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from tables.table_helpers import columns_of, save_rows, score, train, write

from gradwood.runtime.errors import GradwoodError
from gradwood.tables import open_source, read_table

NAMES = ["grade", "town", "sales"]
BODY = [
    [("Poor", "Good")[at % 2], ("Oslo", "Rome", "Bern")[at % 3], at * at + 0.5] for at in range(16)
]
SUM = sum(row[2] for row in BODY)

either_format = pytest.mark.parametrize("suffix", [".csv", ".xlsx"])


@pytest.fixture(scope="module")
def schema():
    rows = BODY + [["Average", "Oslo", 1.5], ["Total", "Rome", 2.5], ["(none)", "Rome", 3.5]] * 3
    return train(pd.DataFrame(rows, columns=NAMES)).schema


@either_format
@pytest.mark.parametrize(
    "last",
    [
        ["Average", "Oslo", 7.5],
        ["Total", None, SUM],
        ["Average", None, None],
        ["(none)", None, None],
    ],
)
def test_a_known_category_is_scored_whatever_follows_it(last, suffix, schema, tmp_path):
    path = save_rows(tmp_path, [NAMES, *BODY, last], suffix)
    expected = score(schema, pd.DataFrame([*BODY, last], columns=NAMES))
    assert_array_equal(score(schema, path, rows=5), expected)
    assert not columns_of(path, schema)[1]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".csv.gz", ".xlsx", ".jsonl", ".parquet"])
def test_rows_of_gaps_are_scored_first_last_and_between(suffix, schema, tmp_path):
    frame = pd.DataFrame(BODY, columns=NAMES)
    frame.iloc[[0, 7, 14, 15]] = None
    path = tmp_path / f"a{suffix}"
    if suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif suffix in (".xlsx", ".parquet"):
        (frame.to_excel if suffix == ".xlsx" else frame.to_parquet)(path, index=False)
    else:
        frame.to_csv(path, index=False, sep="\t" if suffix == ".tsv" else ",")
    assert_array_equal(score(schema, path, rows=3), score(schema, frame))
    assert not columns_of(path, schema)[1]


@pytest.mark.parametrize("blank", ["", "\n", "  \n"])
def test_blank_lines_are_not_records_and_places_allow_for_them(blank, tmp_path):
    path = write(tmp_path, f"{blank},\n{blank}1.5,2.5\n,\n{blank}")
    with open_source(write(tmp_path, "a,b\n" + path.read_text(), "named.csv")) as source:
        table = read_table(source)
        assert len(table) == 3
        assert table.source.where(2).startswith(f"line {4 + 2 * len(blank[:1])} ")
    assert columns_of(path, header=False)[0]["column1"] == ["", "2.5", ""]


@either_format
@pytest.mark.parametrize(
    ("footer", "n_kept"),
    [
        ([["Total", None, SUM]], 0),
        ([["Total", "all", SUM]], 0),
        ([[None, None, None], ["Mean", None, round(SUM / 16, 1)], [None, None, None]], 0),
        ([["Total", "Oslo", 12.5]], 1),  # a company, say
        ([["Average", "Rome", SUM / 16]], 1),
        ([["Average", "Rome", 4], ["Total", "all", SUM + 4]], 1),
    ],
)
def test_a_caption_makes_a_footer_only_with_other_evidence(footer, n_kept, suffix, tmp_path):
    columns, notes = columns_of(save_rows(tmp_path, [NAMES, *BODY, *footer], suffix))
    assert columns["grade"] == [row[0] for row in BODY + footer[:n_kept]]
    assert len(notes) == (n_kept < len(footer))
    assert not any(word in note for note in notes for word in ("Total", "Mean"))


def test_a_caption_that_occurs_beyond_the_first_rows_is_data(tmp_path):
    rows = [NAMES, *BODY * 70, ["Total", "Oslo", 1], *BODY, ["Total", None, 71 * SUM + 1]]
    assert len(train(save_rows(tmp_path, rows, ".csv")).x) == len(rows) - 1
    rows[-18][0] = "Poor"
    trained = train(save_rows(tmp_path, rows, ".csv"))
    assert len(trained.x) == len(rows) - 2
    assert f"from line {len(rows)} of" in trained.notes


@pytest.mark.parametrize("first", ["P0,tall,heavy", "Ann,pending,n.d.", ",<LOD,", ",not asked,"])
def test_a_first_record_with_words_for_numbers_is_not_units(first, tmp_path):
    body = "".join(f"P{at},{at},{at * at}\n" for at in range(1, 13))
    columns, notes = columns_of(write(tmp_path, f"who,a,b\n{first}\n{body}"))
    assert (len(columns["a"]), notes) == (13, [])


@either_format
def test_a_first_record_of_a_known_category_is_not_units(suffix, schema, tmp_path):
    rows = [[*NAMES, "cost"], ["Average", None, "low", "high"], *([*row, 1] for row in BODY)]
    path = save_rows(tmp_path, rows, suffix)
    assert columns_of(path, schema)[0]["grade"][0] == "Average"
    columns, (note,) = columns_of(path)
    assert columns["grade"][0] == "Poor" and "low" not in note


@either_format
def test_a_repeated_header_is_skipped_unless_it_can_be_data(suffix, tmp_path):
    rows = [["who", 2019, 2020], ["a", 0.5, 1.5], ["b", 2.5, 3.5]]
    trained = train(save_rows(tmp_path, rows * 2, suffix))
    assert len(trained.x) == 4 and "names again" in trained.notes
    rows = [["a", "b"], ["a", "a"], ["b", "b"], ["a", "b"]]
    assert columns_of(save_rows(tmp_path, rows, suffix)) == ({"a": [*"aba"], "b": [*"abb"]}, [])


@pytest.mark.filterwarnings("error::DeprecationWarning:gradwood")
def test_merged_cells_hold_their_value(tmp_path):
    book = openpyxl.Workbook()
    rows = [
        ["Report"],
        ["region", "size"],
        [None, "w", "h"],
        ["east", 1, 2],
        [None, 3],
        ["west", 4, 5],
    ]
    for row in [*rows, ["Source: the ledger"]]:
        book.active.append([None, *row])
    for cells in ("B1:D1", "B2:B3", "C2:D2", "B4:B5", "C5:D5", "B7:D8"):
        book.active.merge_cells(cells)
    book.create_sheet("Unused")
    book.save(path := tmp_path / "a.xlsx")
    columns, notes = columns_of(path)
    assert columns == {"region": ["east", "east", "west"], "w": [1, 3, 4], "h": [2, 3, 5]}
    assert len(notes) == 2  # the title and the footnote, and nothing of the empty sheet


def test_a_workbook_whose_format_gives_no_merged_cells(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(
        f"<table:table-row>{cell * 2}</table:table-row>".format(*it) for it in ("ab", "xy")
    )
    with zipfile.ZipFile(path := tmp_path / "a.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="s">{rows}</table:table>')
    assert columns_of(path) == ({"a": ["x"], "b": ["y"]}, [])


@pytest.mark.parametrize("cell", ["1_000", "+-1", "2.5_0"])
def test_a_false_number_is_a_word_however_late(cell, tmp_path):
    lines = [f"{at}.5,a_{at % 2}_1\n" for at in range(1500)]
    schema = train(write(tmp_path, "x,c\n" + "".join(lines))).schema
    with pytest.raises(GradwoodError, match="line 1502"):
        score(schema, write(tmp_path, "x,c\n" + "".join(lines) + f"{cell},a_1_1\n"))
    assert np.isfinite(score(schema, write(tmp_path, "x,c\n" + "".join(lines)))).all()


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_a_known_category_after_the_numbers_is_data(suffix, tmp_path):
    rows = [["x", "brand"], *([at + 0.5, "Shell"] for at in range(12)), [72, "Total"]]
    path = save_rows(tmp_path, rows, suffix)
    assert len(train(path).x) == 12
    assert len(score(train({"x": [1.5, 2], "brand": ["Total", "Shell"]}).schema, path)) == 13
    assert len(train(save_rows(tmp_path, [rows[0], [0, "Total"], *rows[1:]], suffix)).x) == 14
