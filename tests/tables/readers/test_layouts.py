"""Headers that are short, absent or numeric, and columns that spaces separate."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from tables.table_helpers import columns_of, save_rows, score, train, write

from gradwood.runtime.errors import GradwoodError

X = [f"{at * 7 % 13}.5" for at in range(12)]
Y = [str(at * at % 7) for at in range(12)]


def rows(template, labels=range(1, 13)):
    return "".join(
        template.format(n, x=x, y=y) + "\n" for n, x, y in zip(labels, X, Y, strict=True)
    )


@pytest.mark.parametrize(
    ("content", "is_guess"),
    [
        ('"x","y"\n' + rows('"{}",{x},{y}', range(90, 30, -5)), False),
        ('"x" "y"\n' + rows('"car no. {}" {x} {y}'), True),
        ('Trial\n"x";"y"\n' + rows('"{}";{x};{y}'), True),
        ('"x"\t"y"\t"z"\n' + rows('"{}"\t{x}\t{y}\t'), False),
        ("x,y\n" + rows("{},{x},{y}", range(12)), True),
        ("        x  y\n" + rows("p{:<3} {x:>4}  {y}"), False),
        ("id,x,y\n" + rows("{},{x},{y},"), False),
        ("x,y\n" + rows("{x},{y},"), False),
        ("x,y,z\n0.5,0,\n" + rows("{x},{y}")[6:], True),
        ("x,y,z\n0.5,0,checked\n" + rows("{x},{y}")[6:], True),
        ("# x y\n" + rows("{x} {y}"), False),
        ("A small trial of two\n\n x\ty\n" + rows(" {x}   {y} "), True),
    ],
    ids=range(12),
)
def test_columns_stay_under_their_names(content, is_guess, tmp_path):
    columns, notes = columns_of(write(tmp_path, content))
    assert (columns["x"], columns["y"]) == (X, Y)
    assert bool(notes) == is_guess


@pytest.mark.parametrize("count", [1, 2])
def test_row_names_need_no_more_than_one_row(count, tmp_path):
    content = '"x","y"\n' + "".join(rows('"{}",{x},{y}').splitlines(True)[:count])
    assert columns_of(write(tmp_path, content))[0]["x"] == X[:count]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y,z\n" + rows("{},{x},{y},"), "ambiguous"),
        ('"x","y","z"\n' + rows('"p{}",{x},{y},'), "ambiguous"),
        ("id,x\n" + rows("{},{x},{y}"), "ambiguous"),
        ("town,x\n" + rows("t{},{x},{y}"), "ambiguous"),
        ("x,y\n" + rows("{x},{y},{y}"), "ambiguous"),
        ("w,x,y\n" + rows("{x},{y}"), "Line 2 .* ragged"),
        ("x,y,z\n" + rows("{x},{y},") + "3,\n", "Line 14 .* ragged"),
        ("x,y,z\n" + rows("{x},{y},{y}") + "3,4\n" * 3, "Line 14 .* ragged"),
        ("x,y,z\n" + rows("{x},{y},ok") + "3,ok\n" * 3, "Line 14 .* ragged"),
        ("x  y\n" + rows("{x}  {y}") + "1 2 3\n", "Line 14 .* ragged"),
    ],
    ids=range(10),
)
def test_columns_that_might_shift_are_refused(content, message, tmp_path):
    with pytest.raises(GradwoodError, match=message):
        columns_of(write(tmp_path, content))


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize("first", [[4.5, 3, "a"], [4.5, 3, "rare"], [4.5, 0], [None, 2]])
def test_a_first_row_of_data_is_not_taken_for_names(first, suffix, tmp_path):
    body = [[float(x), int(y), "ab"[int(y) % 2]][: len(first)] for x, y in zip(X, Y, strict=True)]
    path = save_rows(tmp_path, [first, *body], suffix)
    with pytest.raises(GradwoodError, match=r"no_header=True.*skip_rows="):
        train(path)
    assert len(train(path, header=False).x) == 13
    named = train(path, skip_rows=0)
    assert len(named.x) == len(score(named.schema, path)) == 12


@pytest.mark.parametrize(
    "names", ["0,1,2", ",0,1", "0,1,target", "name,2019,2020", "2021,2015,2010", "400,402.5,407"]
)
def test_numbers_can_be_names(names, tmp_path):
    columns, notes = columns_of(write(tmp_path, f"{names}\n" + rows("{x},{x},{x}")))
    assert list(columns)[1:] == names.split(",")[1:]
    assert not notes


@pytest.mark.parametrize(("names", "is_sure"), [("1,2,3", True), ("10,50,20", False)])
def test_words_unlike_their_columns_show_numbers_to_be_names(names, is_sure, tmp_path):
    body = "".join(f"p{at},{at},{60 - at},{at * 7 % 60},{'ab'[at % 2]}\n" for at in range(60))
    columns, notes = columns_of(write(tmp_path, f"pupil,{names},group\n{body}"))
    assert list(columns) == ["pupil", *names.split(","), "group"]
    assert bool(notes) != is_sure


def test_one_column_that_was_divided_at_spaces_is_explained(tmp_path):
    cars = ["Fiat 500", "Peugeot 208", "Peugeot 308"]
    trained, path = train({"car model": cars}), write(tmp_path, "\n".join(["car model", *cars]))
    assert (score(trained.schema, path) == trained.x).all()  # its name says that it is CSV
    path = path.rename(path.with_suffix(".txt"))
    with pytest.raises(GradwoodError, match="divided at spaces: delimiter=','"):
        score(trained.schema, path)
    assert (score(trained.schema, path, delimiter=",") == trained.x).all()


def test_names_that_could_be_data_are_pointed_out(tmp_path):
    (note,) = columns_of(write(tmp_path, "0,1\n" + rows("{y},{y}")))[1]
    assert "line 1" in note and "--no-header" in note


FRAME = pd.DataFrame(
    {
        "home town": ["New York", "Oslo", "La Paz", "San Jose"],
        "seen": [f"2024-01-0{day} 10:00:00" for day in "1234"],
        "body mass": ["1.5", "22.5", "3.0", "4.25"],
        "n": ["1", "", "30", "4"],
    }
)


@pytest.mark.parametrize(
    "content",
    [
        FRAME.to_string(),
        FRAME.to_string(index=False),
        "\n".join("".join(f"{it:<22}" for it in row) for row in [FRAME.columns, *FRAME.values]),
        FRAME.to_csv(sep=" ", index=False),
        FRAME.to_csv(sep=" ", index=False, quoting=csv.QUOTE_ALL).replace('" "', '"   "'),
    ],
    ids=range(5),
)
def test_spaced_tables_may_have_spaces_and_gaps_in_their_values(content, tmp_path):
    columns, notes = columns_of(write(tmp_path, content))
    assert {name: columns[name] for name in FRAME} == FRAME.to_dict("list")
    assert not notes


def test_numpy_s_own_text_is_read(tmp_path):
    values = np.random.default_rng(0).normal(size=(9, 3))
    np.savetxt(out := io.StringIO(), values)
    assert (train(write(tmp_path, out.getvalue()), header=False).x == np.float32(values)).all()


@pytest.mark.parametrize(
    "lines",
    [
        ["full name", "Ann Lee", "Bo Li"],
        ["net mass", "1 kg", "2 kg"],
        ["mass", "1 kg", "2 g"],
        ["seen", "2024-01-02 10:00"],
        ["town", "New York", "La Paz"],
        ["full name", *["Ann Lee", "Bo Li"] * 4, "Cy van Dam"],
    ],
)
def test_one_column_of_phrases_stays_whole(lines, tmp_path):
    assert columns_of(write(tmp_path, "\n".join(lines)))[0] == {lines[0]: lines[1:]}
