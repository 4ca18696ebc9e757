import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from tables.table_helpers import one_column, train

from gradwood.runtime.errors import GradwoodError
from gradwood.tables import Label, open_source, read_table


@pytest.mark.parametrize(
    ("cells", "task", "classes"),
    [
        (["yes", " no", "NA"], "binary", ("no", "yes")),
        (["1", "-1", ""], "binary", (-1, 1)),
        (["1.0", "0.0"], "binary", (0, 1)),
        (["0.5", "1.5"], "binary", (0.5, 1.5)),
        (["True", "False", "TRUE"], "binary", ("False", "TRUE")),
        (["10%", "20%"], "binary", ("10%", "20%")),
        (["007", "7", "12"], "multiclass", ("007", "12", "7")),
        (["1", "2", "None"], "multiclass", ("1", "2", "None")),
        (range(3), "regression", ()),
        (["3.1", "3.10", "3.9"], "multiclass", ("3.1", "3.10", "3.9")),
        (["3.1", "3.10"], "binary", ("3.1", "3.10")),
        (["2.5", "2.50", "1.75", "3"], "regression", ()),
        (["yes", "Yes", "no", "yes"], "binary", ("no", "yes")),
        (["1 star", "2 stars", "3 stars"], "multiclass", ("1 star", "2 stars", "3 stars")),
        (["0.5", "1", "2"], "regression", ()),
        (["$1,000.50", "$3", "$4"], "regression", ()),
    ],
)
def test_task_and_classes(cells, task, classes, tmp_path):
    trained = train(one_column(tmp_path, cells), "x")
    label = trained.label
    assert (label.task, label.classes) == (task, classes)
    assert list(map(type, label.classes)) == list(map(type, classes))
    assert Label.from_json(json.loads(json.dumps(label.to_json()))) == label
    assert np.isnan(trained.y).tolist() == [cell in ("", "NA") for cell in cells]
    if classes:
        assert set(trained.y[~np.isnan(trained.y)]) == set(range(len(classes)))


@pytest.mark.parametrize(
    "codes", [[3, 10, 5], ["3.0", "1.0", "2.0"], [2**60, 2**60 + 1, 3], range(1000)]
)
def test_whole_numbers_may_yet_be_classes(codes, tmp_path):
    path = one_column(tmp_path, codes)
    trained = train(path, "x")
    label, numbers = trained.label, [int(str(code).removesuffix(".0")) for code in codes]
    assert (label.task, label.possible_classes) == ("regression", tuple(sorted(numbers)))
    assert not trained.notes and "possible_classes" not in label.to_json()
    no_range = replace(label.notation, low=None, high=None)
    classified = Label("x", "multiclass", label.possible_classes, no_range)
    assert classified == train(path, "x", task="multiclass").label
    with open_source(path) as source:
        positions = classified.encode(read_table(source, ["x"]))
    assert [classified.classes[int(at)] for at in positions] == numbers


@pytest.mark.parametrize(
    ("cells", "task"),
    [(range(1001), None), ([0, 1], None), ([1, 2, 3], "regression"), ([1, 2, 3.5], None)],
)
def test_other_numbers_have_no_possible_classes(cells, task, tmp_path):
    trained = train(one_column(tmp_path, cells), "x", task=task)
    assert not trained.label.possible_classes and not trained.notes


def test_a_declared_target_is_classified_however_many_codes_it_has():
    codes = np.arange(1200) * 3
    label = train({"x": pd.Categorical(codes), "other": codes / 7}, "x").label
    assert (label.task, label.classes) == ("multiclass", tuple(codes))


@pytest.mark.parametrize(
    ("cells", "task", "message"),
    [
        (["a", "a", ""], None, "only one value, 'a'"),
        (["", "NA"], None, "empty in every row"),
        (["1", "2", "3"], "binary", "two values"),
        (["1", "two"], "regression", "'two' on line 3"),
        ([*range(50), "lots"], None, "'lots' on line 52.*task='multiclass'"),
        (["1.5", "2.5", "inf"], None, "infinite on line 4"),
        ([f"u{at}" for at in range(1001)], None, "1,001 different"),
    ],
)
def test_bad_labels(cells, task, message, tmp_path):
    with pytest.raises(GradwoodError, match=message):
        train(one_column(tmp_path, cells), "x", task=task)


def test_labels_of_a_frame_keep_their_type_and_read_a_file(tmp_path):
    for stored, written in (([True, False], "TRUE"), (["1", "0"], "1"), ([1.0, 0.0], "1.0")):
        label = train({"x": stored, "other": [1, 2]}, "x").label
        assert label.classes == tuple(stored[::-1])
        with open_source(one_column(tmp_path, [written, "7"])) as source:
            table = read_table(source)
            np.testing.assert_array_equal(label.encode(table, unseen_ok=True), [1, np.nan])
            with pytest.raises(GradwoodError, match=r"7.* on line 3.* not among the classes"):
                label.encode(table)


@pytest.mark.parametrize(
    ("cells", "task", "note"),
    [
        (["0", "1", "."], None, "has '.' among its numbers: no label"),
        (["0", "1", "2", "x"], None, "has 'x' among its numbers, so each value is a class"),
        (["3.9", "3.10", "3.11"], None, "like versions"),
        (["yes", "Yes", "no", "yes"], None, "letter case"),
        (["5%", "7.5%", "9%"], None, "predicted, as 0.5"),
        (["5%", "9%"], "regression", "predicted, as 0.5"),
    ],
)
def test_a_reading_that_may_surprise_gets_a_note(cells, task, note, tmp_path):
    assert note in train(one_column(tmp_path, cells), "x", task=task).notes


def encoded(label, data):
    with open_source(data) as source:
        return label.encode(read_table(source, [label.name]))


@pytest.mark.parametrize("task", [None, "multiclass"])
def test_labels_that_are_one_number_stay_two_classes(task, tmp_path):
    cells = ["1.2", "1.20", "2.0"] if task is None else ["250.5", "250.50", "401.09"]
    for data in (one_column(tmp_path, cells), {"x": cells, "other": [1, 2, 3]}):
        trained = train(data, "x", task=task)
        assert trained.label.classes == tuple(cells) and trained.y.tolist() == [0, 1, 2]
    assert train(one_column(tmp_path, [1, "1.00", 2, 3]), "x", task="multiclass").y[1] == 0


@pytest.mark.parametrize("mark", ["...", "***", ":", "#DIV/0!", "-999"])
@pytest.mark.parametrize("values", [[0, 1], [1, 2, 3, 4], [at / 4 for at in range(40)]])
def test_marks_and_sentinels_among_numbers_are_no_label(values, mark, tmp_path):
    clean = train({"x": values, "other": values}, "x").label
    path = one_column(tmp_path, [*values, mark])
    trained = train(path, "x")
    label = Label.from_json(json.loads(json.dumps(trained.label.to_json())))
    assert (label.task, label.classes) == (clean.task, clean.classes) and mark in trained.notes
    assert trained.label.possible_classes == clean.possible_classes
    np.testing.assert_array_equal(encoded(label, path), [*values, np.nan])


def test_symbols_and_codes_that_are_asked_for_stay_classes(tmp_path):
    for cells in ([1, 2, 999], [1, 2, "*", "#"]):
        label = train(one_column(tmp_path, cells), "x", task="multiclass").label
        assert len(label.classes) == len(cells)


def test_a_target_with_a_unit_or_of_durations_is_a_quantity(tmp_path):
    trained = train(one_column(tmp_path, [f"{at} kg" for at in range(30)]), "x")
    assert trained.y.tolist() == list(range(30)) and not trained.label.possible_classes
    with pytest.raises(GradwoodError, match=r"'5 lb' on line 2 .* in 'kg'"):
        encoded(Label.from_json(trained.label.to_json()), one_column(tmp_path, ["5 lb"]))
    waits = pd.to_timedelta(np.arange(30) * 5000, "s")
    path = one_column(tmp_path, waits)
    for data in (path, {"x": waits, "other": range(30)}):
        label = train(data, "x").label
        assert label.task == "regression" and not label.possible_classes
        assert encoded(label, path).tolist() == list(waits.total_seconds())


def test_float32_classes_are_found_from_any_source(tmp_path):
    stored = np.float32([0.1, 0.7])
    label = train({"x": stored, "other": [1, 2]}, "x").label
    assert label.classes == (0.1, 0.7)
    for data in ({"x": stored}, {"x": stored.tolist()}, one_column(tmp_path, [0.1, 0.7])):
        assert encoded(label, data).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("trained", "later", "expected"),
    [
        (["5%", "12%", "31%"], ["10", "20"], None),
        (["5%", "12%", "31%"], ["0.1", "45%"], [0.1, 0.45]),
        ([5, 12, 31], ["10%"], None),
        (["0.05", "0.12", "0.31"], ["10%"], [0.1]),
        (["$5", "$12", "$31"], ["€10"], None),
        (["$5", "$12", "$31"], ["10"], [10]),
    ],
)
def test_a_target_cannot_change_its_scale_or_currency(trained, later, expected):
    record = train({"x": [1, 2, 3], "y": trained}, "y").label.to_json()
    assert record["high"] in (0.4, 40)  # and no row's own label
    label = Label.from_json(json.loads(json.dumps(record)))
    with open_source({"y": later}) as source:
        if expected is None:
            with pytest.raises(GradwoodError, match=r"Column 'y' has .* in training"):
                label.encode(read_table(source))
        else:
            assert label.encode(read_table(source)).tolist() == expected
