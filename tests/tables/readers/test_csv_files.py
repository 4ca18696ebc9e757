import csv
import gzip
import io
import os
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tables.table_helpers import columns_of, score, train, write

from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import joined
from gradwood.tables import ReadOptions, open_source, read_table

PENGUINS = Path(__file__).parents[3] / "examples" / "penguins.csv"
TEXT = PENGUINS.read_text()
ROWS = list(csv.reader(io.StringIO(TEXT)))
HEADER, BODY = TEXT.split("\n", 1)


def saved(change=lambda cell: cell, rows=ROWS, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([change(cell) for cell in row] for row in rows)
    return out.getvalue()


def with_mass(spell):
    return [ROWS[0]] + [
        [*row[:5], "NA" if row[5] == "NA" else spell(int(row[5])), *row[6:]] for row in ROWS[1:]
    ]


def with_line(number, line):
    lines = TEXT.splitlines()
    return "\n".join([*lines[: number - 1], line, *lines[number - 1 :]]) + "\n"


@pytest.fixture(scope="module")
def clean():
    return train(PENGUINS, "species")


def test_clean_file_matches_a_plain_reading(clean):
    for at, name in enumerate(ROWS[0][1:]):
        cells = [row[at + 1] for row in ROWS[1:]]
        levels = sorted(set(cells) - {"NA"})
        value = levels.index if name in ("island", "sex") else float
        assert_array_equal(
            clean.x[:, at], np.float32([np.nan if c == "NA" else value(c) for c in cells])
        )
    assert clean.x.flags.f_contiguous
    assert [clean.label.classes[int(at)] for at in clean.y] == [row[0] for row in ROWS[1:]]


RESAVED = {
    "decimal commas": saved(lambda cell: cell.replace(".", ","), delimiter=";"),
    "quoted decimal commas": saved(lambda cell: cell.replace(".", ",")),
    "German": saved(
        lambda cell: cell.translate({44: 46, 46: 44}), with_mass("{:,}".format), delimiter=";"
    ),
    "tabs": saved(delimiter="\t"),
    "bars": saved(delimiter="|"),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "byte-order mark": "\ufeff" + saved(),
    "old Mac": TEXT.replace("\n", "\r"),
    "mixed line ends": TEXT.replace("\n", "\r\n", 100),
    "title": "Penguins\nExported 3 March, 2024\n\n" + TEXT,
    "padded title": "Penguins,,,,,,,\n,,,,,,,\n" + TEXT,
    "wordy title": "Size, sex, island, year, species, by Palmer Station\n" + TEXT,
    "title and semicolons": "Penguins, all\n" + saved(lambda c: c.replace(".", ","), delimiter=";"),
    "long preamble": "# a, b, c, 4, 5\n" * 70 + TEXT,
    "Excel's hint": "sep=;\n" + saved(delimiter=";"),
    "empty rows": "\n" + with_line(9, "\n") + "\n\n",
    "rows of spaces": with_line(9, "   \n\t"),
    "spaces": saved(lambda cell: f"  {cell} "),
    "spaces before quotes": "\n".join(",  ".join(f'"{cell}"' for cell in row) for row in ROWS),
    "trailing delimiter": TEXT.replace("\n", ",\n"),
    "trailing delimiter in rows": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "trailing delimiter in header": HEADER + ",\n" + BODY,
    "line break in the header": TEXT.replace("species", '"species\n"', 1),
    "line break in the title": '"Penguins\nof Palmer",,,,,,,\n' + TEXT,
    "tabs after commas": TEXT.replace(",", ",\t"),
    "tabs before commas": TEXT.replace(",", "\t,"),
    "R's row names": "\n".join(
        [HEADER, *(f'"{at}",{line}' for at, line in enumerate(BODY.splitlines(), 1))]
    ),
    "totals": TEXT + "Total,,15021.3,5865.7,68713,1437000,,\n",
    "footnotes": TEXT + ",,,,,,,\nSource: Palmer LTER,,,,,,,\n* not checked,,,,,,,\n",
    "totals and a bare footnote": TEXT + "Total,,1,2,3,4,,\n\n(344 rows affected)\n\x1a",
    "units": with_line(2, ",,mm,mm,mm,g,-,"),
    "one unit below a title": "Penguins\n\n" + with_line(2, ",,,,,(g),,"),
    "descriptions": with_line(2, 'Kind,Place,"Bill,\nlength",Depth,Wing,Mass,Sex,When'),
    "Markdown's fence": f"```csv\n{TEXT}```\n",
    "a rule": with_line(2, ",".join(["---"] * 8)),
    "totals and averages": TEXT + "Total (344),,1,2,3,4,,\nAverage,,1,2,3,4,,\n",
    "bare sums": TEXT + "\n,,15021.3,5865.7,68713,1437000,,\n",
    "one sum under any caption": TEXT + "Yhteensä,,,,,1437000,,\nSource: Palmer LTER\n",
    "header again, with its byte-order mark": with_line(200, "\ufeff" + HEADER),
    "single spaces": saved(delimiter=" "),
    "padded with spaces": "\n".join("".join(f"{cell:>18}" for cell in row) for row in ROWS),
    "spaces and decimal commas": saved(lambda cell: cell.replace(".", ","), delimiter=" "),
    "header again": with_line(200, HEADER),
    "thousands": saved(rows=with_mass("{:,}".format)),
    "currency": saved(rows=with_mass("${:,.2f}".format)),
    "gzip": gzip.compress(TEXT.encode()),
    **{f"missing as {word!r}": TEXT.replace("NA", word) for word in ("", " ", "N/A", "?", "null")},
}


@pytest.mark.parametrize("way", RESAVED)
def test_resaved_file_gives_the_same_matrix(way, clean, tmp_path):
    path = write(tmp_path, RESAVED[way])
    again = train(path, " SPECIES")
    assert again.schema.features == clean.schema.features
    assert_array_equal(again.x, clean.x)
    assert_array_equal(again.y, clean.y)
    assert_array_equal(score(clean.schema, path, rows=100), clean.x)
    assert_array_equal(score(again.schema, PENGUINS), clean.x)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_line(7, "Adelie,Dream,1,2"), "Line 7 .* 4 fields .* has 8"),
        (with_line(2, "Adelie,Dream,1,2,3,4,male,2007,9"), "Line 2 .* 9 fields"),
        (with_line(7, "Adelie,Dream,1,2,3,4,5,2007,"), "Line 7 .* 9 fields"),
        (with_line(7, "Adelie,Dream,1,2,3,4,5,2007,NA"), "Line 7 .* 9 fields"),
        ("Title\n\n" + with_line(300, "Adelie"), "Line 302 .* ragged"),
        ("species,b,c\n" + "x,0.5,\n" * 2000 + "x,1,234.5,\n", "Line 2002 .* 4 fields"),
        ("species,b,c\n" + "x,0.5,y\n" * 2000 + "x,1,234.5,\n", "Line 2002 .* 4 fields"),
        ("species,b,c\nx,,y\n" + "x,0.5,y\n" * 2000 + "x,1,234.5,\n", "Line 2003 .* 4 fields"),
        (with_line(300, "Source: Palmer LTER"), "Line 300 .* ragged"),
        (TEXT + "\nAdelie\n", "Line 347 .* ragged"),
        (TEXT[:-12], "Line 345 .* ragged"),
        (with_line(5, 'Adelie,"Dream,1,2,3,4,male,2007'), "Line 5 .* quote"),
        ('species,b\n1,"x\n2,"y"\n3,z\n', "Line 2 .* quote"),
        (with_line(9, "Adelie,Île,1,2,3,4,male,2007").encode("cp1252"), "Line 9 .*encoding="),
        ((TEXT + BODY * 3 + "A,Île,1,2,3,4,m,7\n").encode("cp1252"), "Line 1378 .*encoding="),
        (TEXT.encode("utf-16"), "Line 1 .*encoding='utf-16'"),
        (TEXT.replace("sex", "island ", 1), "duplicate .* 'island' heads columns 2 and 7"),
        (TEXT.replace("species", "specie", 1), "no column 'species'.*Did you mean 'specie'"),
        (gzip.compress(TEXT.encode())[:-50], "cut off"),
        ("", "is empty"),
        ("\n \n", "is empty"),
        (HEADER, "is empty"),
        ("species," + "x" * 2_000_000, "Line 1 .* limit"),
    ],
    ids=range(23),
)
def test_broken_file_names_the_cause(content, message, tmp_path):
    with pytest.raises(GradwoodError, match=message) as caught:
        train(write(tmp_path, content), "species")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (TEXT.encode("utf-16"), {"encoding": "utf-16"}),
        (gzip.compress(TEXT.encode("cp500")), {"encoding": "cp500"}),
        (saved(delimiter="~"), {"delimiter": "~"}),
        (saved(delimiter="\t"), {"delimiter": "\\t"}),
        (TEXT.replace(",", "   "), {"delimiter": "space"}),
        ("a,b,c,d,e,f,g,h\n" + TEXT, {"skip_rows": 1}),
        ('"Palmer penguins\n' + TEXT, {"skip_rows": 1}),
    ],
    ids=range(7),
)
def test_options_settle_what_cannot_be_known(content, options, clean, tmp_path):
    assert_array_equal(train(write(tmp_path, content), "species", **options).x, clean.x)


@pytest.mark.parametrize(
    "options",
    [{"encoding": "nope"}, {"delimiter": "ab"}, {"skip_rows": -1}, {"decimal": ";"}],
)
def test_bad_options_name_their_keyword(options):
    with pytest.raises(GradwoodError, match=f"^{next(iter(options))}="):
        ReadOptions(**options)


@pytest.mark.parametrize("seed", range(25))
def test_what_the_csv_module_writes_is_read_back(seed, tmp_path):
    rng = random.Random(seed)
    words = ["a", "b c", "d,e", "f;g", 'h"i', '"j"', "k\nl", "m\r\nn", "#o", "p\\", "'q", "é", ""]
    words = rng.sample(words, 4)
    names = [f"{rng.choice(words)}_{at}" for at in range(rng.randint(3, 5))]
    rows = [
        [f"{rng.random():.2f}", *(rng.choice(words) for _ in names[1:])]
        for _ in range(rng.choice([1, 2, 30, 1200]))
    ]
    above = rng.choice([[], [[]], [[], ["Title"], []], [["Title"] + [""] * len(names[1:])]])
    content = rng.choice(["", "\ufeff"]) + saved(
        rows=[*above, names, *rows],
        delimiter=rng.choice(",;\t"),
        lineterminator=rng.choice(["\n", "\r\n"]),
        quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    )
    with open_source(write(tmp_path, content.removesuffix(rng.choice(["", "\r\n"])))) as source:
        table = read_table(source, names[1:])
    assert table.names == names
    first, *others = (table.column(name).to_pylist() for name in names)
    assert list(map(float, first)) == [float(row[0]) for row in rows]
    assert list(map(list, zip(*others, strict=True))) == [row[1:] for row in rows]


def test_files_without_a_header_match_by_position(clean, tmp_path):
    bare = train(write(tmp_path, BODY), "0", header=False)
    assert bare.label.name == "column0"
    assert_array_equal(bare.x, clean.x)
    unlabelled = write(tmp_path, saved(rows=[row[1:] for row in ROWS[1:]]))
    for schema in (bare.schema, clean.schema):
        assert_array_equal(score(schema, unlabelled, header=False), clean.x)


def test_each_file_loses_its_footer_aloud_whatever_the_batches(clean, tmp_path):
    footer = "Total,,1,2,3,4,,\nSource: Palmer LTER,,,,,,,\n"
    write(tmp_path, saved(rows=ROWS[:101]) + footer, "1.csv")
    write(tmp_path, saved(rows=[ROWS[0], *ROWS[101:]]) + footer, "2.csv")
    trained = train(tmp_path / "*.csv", "species")
    assert_array_equal(trained.x, clean.x)
    assert trained.notes.count("2 rows of totals or footnotes") == 2
    for rows in (1, 100, 101):
        assert_array_equal(score(clean.schema, tmp_path / "*.csv", rows=rows), clean.x)


def test_rows_that_only_resemble_a_footer_are_kept(tmp_path):
    for body, n_rows in (
        ("Men,1,2\nWomen,2,3\nTotal,3,5\n" * 9, 27),
        ("Men,1,2\nWomen,2,3\nTotal,3,5\n", 3),
        ("Men,1,2\n" * 20 + "Total,3,5\nWomen,2,3\n", 22),
        ("Men,1,2\n" * 20 + "All,20,3\n", 21),
        ("Men,0,\n" * 20 + "Men,1,\nWomen,1,\n", 22),
        ("Men,1,\nMen,-1,\n" * 10 + "Women,0,\n", 21),
        ("Re: one,1,2\nRe: two,2,3\nRe: three,,\n", 3),
    ):
        path = write(tmp_path, "who,a,b\n" + body)
        assert len(score(train(path).schema, path, rows=1)) == n_rows


@pytest.mark.parametrize(
    "first",
    [
        "z,unknown,unknown",
        "z,unknown,Unknown",
        "x,low,high",
        "z,$5,high",
        ",-,NA",
        ",,#DIV/0!",
        ",inf,-inf",
    ],
)
def test_a_first_row_that_only_resembles_units_is_kept(first, tmp_path):
    body = "".join(f"x,{at},{at * at}\n" for at in range(12))
    with open_source(write(tmp_path, f"a,b,c\n{first}\n{body}")) as source:
        assert len(read_table(source)) == 13


def test_skipped_units_are_named_and_can_be_kept(clean, tmp_path):
    path = write(tmp_path, with_line(2, ",,mm,mm,mm,g,,") + "Adelie,Dream,long,2,3,4,male,2007\n")
    with pytest.raises(GradwoodError, match="'long' on line 347"):
        score(clean.schema, path)
    assert f"Skipped line 2 of {path}, which belongs to the header" in train(path, "species").notes
    assert len(train(path, skip_rows=0).x) == 346


def test_a_lone_column_keeps_its_missing_values(tmp_path):
    schema = train(write(tmp_path, "x\n1.5\n2.5\n")).schema
    path = write(tmp_path, 'x\n1.5\n""\n\n2.5\n')
    assert_array_equal(score(schema, path)[:, 0], [1.5, np.nan, np.nan, 2.5])


def test_a_wrong_encoding_is_named(tmp_path):
    with pytest.raises(GradwoodError, match=r"not ascii text .*encoding="):
        train(write(tmp_path, "x,y\né,1\n"), encoding="ascii")


def test_scoring_takes_one_row_any_order_and_an_empty_column(clean, tmp_path):
    names = "Year,SEX,body mass g,extra,flipper_length_mm,bill_depth_mm,bill_length_mm, island"
    path = write(tmp_path, f"{names}\n2008,,,hi,190,18.5,NA,Dream")
    assert_array_equal(score(clean.schema, path), [[1, np.nan, 18.5, 190, np.nan, np.nan, 2008]])
    assert score(clean.schema, write(tmp_path, names)).shape == (0, 7)
    with pytest.raises(GradwoodError, match=r"lacks the column 'year'.*Did you mean 'yeer'"):
        score(clean.schema, write(tmp_path, TEXT.replace("year", "yeer")))


def test_late_surprises_neither_lose_nor_repeat_streamed_rows(tmp_path):
    values = np.arange(600_000) + 0.5
    lines = [f"{value},{'ab'[at % 2]}" for at, value in enumerate(values.tolist())]
    schema = train(write(tmp_path, "\n".join(["x,c", *lines[:50]]))).schema
    lines[550_000] = f'"${values[550_000]:,}",a'
    lines[590_000] += "\n  \r"
    assert_array_equal(score(schema, write(tmp_path, "\n".join(["x,c", *lines])))[:, 0], values)


def test_a_code_after_the_first_rows_still_makes_a_category(tmp_path):
    path = write(tmp_path, "x,c\n" + "0.5,12\n1.5,7\n" * 2000 + "2.5,007\n")
    assert train(path).schema.columns[1].categories == ("007", "12", "7")


def test_a_word_at_prediction_is_found_by_its_line(tmp_path):
    schema = train(write(tmp_path, "x,c\n1.5,a\n2.5,b\n")).schema
    path = write(tmp_path, 'Title\nx,c\n\n1.5,"two\nlines"\n,\n' + "1.5,a\n" * 3000 + "heavy,a\n")
    with pytest.raises(GradwoodError, match=r"'x' has 'heavy' on line 3007 of .*categorical="):
        score(schema, path, rows=1000)


def test_globs_join_files_by_name_in_natural_order(clean, tmp_path):
    write(tmp_path, saved(rows=ROWS[:101]), "part-2.csv")
    write(tmp_path, saved(rows=[row[::-1] for row in [ROWS[0], *ROWS[101:]]]), "part-10.csv")
    assert_array_equal(train(tmp_path / "part-*.csv", "species").x, clean.x)
    with open_source(tmp_path / "part-*.csv") as source:
        assert read_table(source).source.where(100) == f"line 2 of {tmp_path / 'part-10.csv'}"
    write(tmp_path, saved(rows=[row[1:] for row in ROWS]), "part-11.csv")
    with pytest.raises(GradwoodError, match=r"part-11.* different columns.*'species'"):
        train(tmp_path / "part-*.csv", "species")


def test_standard_input(clean, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode())))
    assert_array_equal(train("-", "species").x, clean.x)


def test_several_workers_refuse_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for source in (pipe, "-"):
        with joined(SimpleNamespace(size=2)), pytest.raises(GradwoodError, match="cannot share"):
            train(source)


def test_odd_paths_and_names_stay_text(tmp_path):
    names = ["<script>", 'a"b', "$x^2$", "收入", "=1+1", "'); DROP TABLE t; --", "A", "a"]
    (tmp_path / "k=v").mkdir()
    write(tmp_path, "wrong\n1\n", "k=v/it's 1.csv")
    rows = [names, [f"0.{at}" for at in range(8)], ["1.5"] * 8]
    trained = train(write(tmp_path, saved(rows=rows), "k=v/it's [1].csv"))
    assert list(trained.schema.kinds) == names
    assert_array_equal(trained.x, np.float32(rows[1:]))


@pytest.mark.parametrize(
    ("name", "message"),
    [("date.csv", "does not exist.*'data.csv'"), ("*.tsv", "No file matches"), ("", "folder")],
)
def test_missing_files(name, message, tmp_path):
    write(tmp_path, TEXT)
    with pytest.raises(GradwoodError, match=message):
        train(tmp_path / name)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("line", [1, 2, 900, 5000])
def test_the_line_that_is_not_utf8_is_named_in_any_block(line, end, tmp_path):
    lines = ["town,size", *(f"Oslo,{at}" for at in range(6000))]
    lines[line - 1] = "Île,1"
    with pytest.raises(GradwoodError, match=f"Line {line} of .* is not UTF-8"):
        columns_of(write(tmp_path, end.join(lines).encode("cp1252")))
