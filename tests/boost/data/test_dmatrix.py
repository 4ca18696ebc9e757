import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import gradwood as gw
from gradwood.boost.data.dmatrix import BorrowedMatrix, dataset_of
from gradwood.matrix.sparse import SparseRows

NAN = np.nan


def cells(data):
    x = dataset_of(data).features.x
    if not isinstance(x, SparseRows):
        return x
    dense = np.full(x.shape, NAN, np.float32)
    dense[np.repeat(np.arange(x.shape[0]), np.diff(x.starts)), x.columns] = x.values
    return dense


@pytest.mark.parametrize("order", "CF")
def test_float32_keeps_its_layout_and_may_be_borrowed(order):
    x = np.ones((5, 3), np.float32, order)
    assert dataset_of(gw.DMatrix(x)).features.x.strides == x.strides
    assert dataset_of(BorrowedMatrix(x)).features.x is x


@pytest.mark.parametrize(
    "given",
    [
        [[1, None], [3, 4]],
        np.array([[1, 9, NAN], [3, 9, 4]])[:, ::2],
        np.array([[1, NAN], [3, 4]], ">f4"),
        np.ma.masked_equal([[1, 2], [3, 4]], 2),
        sparse.csc_array([[1, 0], [3, 4]]),
        sparse.csr_matrix(([1, 4, 1, 2], [0, 1, 0, 0], [0, 1, 4])),  # unsorted, with a duplicate
        pd.DataFrame({"a": [1, 3], "b": pd.array([None, 4], "Int64")}),
        pd.DataFrame({"a": [1, 3], "b": pd.array([None, 4], "float64[pyarrow]")}),
        pl.DataFrame({"a": [1, 3], "b": [None, 4.0]}),
        pl.LazyFrame({"a": [1, 3], "b": [None, 4]}),
        pa.table({"a": [1, 3], "b": pa.chunked_array([[None], [4]], pa.int8())}),
    ],
    ids=lambda given: type(given).__name__,
)
@pytest.mark.filterwarnings("ignore:The LazyFrame")
def test_every_kind_of_table_gives_the_same_cells(given):
    data = gw.DMatrix(given)
    assert_array_equal(cells(data), np.array([[1, NAN], [3, 4]], np.float32), strict=True)
    assert (data.num_row(), data.num_col(), data.num_nonmissing()) == (2, 2, 3)
    assert_array_equal(data.get_data().toarray(), [[1, 0], [3, 4]])


def test_a_stored_zero_is_zero_unless_zero_is_missing():
    stored = sparse.csr_matrix(([0.0, 3.0], [0, 2], [0, 2]))
    assert_array_equal(cells(gw.DMatrix(stored)), [[0, NAN, 3]])
    for given in (stored, dense := np.array([[0, NAN, 3]], np.float32)):
        assert_array_equal(cells(gw.DMatrix(given, missing=0)), [[NAN, NAN, 3]])
    assert stored.data[0] == dense[0, 0] == 0


@pytest.mark.parametrize("wrap", [np.asarray, np.asfortranarray, sparse.csr_matrix, pd.DataFrame])
@pytest.mark.parametrize("value", [-np.inf, 1e39])
def test_infinity_is_refused_with_its_place(wrap, value):
    x = np.ones((4, 3))
    x[2, 1] = value
    with pytest.raises(gw.GradwoodError, match=r"row 2, column '?1"):
        gw.DMatrix(wrap(x))
    assert gw.DMatrix(wrap(x), missing=value).num_nonmissing() == 11


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"n": [1, 2, 3], "b": True, "c": pd.Categorical(["ü", None, "a"])}),
        pl.DataFrame(
            {"n": [1, 2, 3], "b": True, "c": pl.Series(["ü", None, "a"], dtype=pl.Categorical)}
        ),
        pl.DataFrame(
            {
                "n": [1, 2, 3],
                "b": True,
                "c": pl.Series(["ü", None, "a"], dtype=pl.Enum(["z", "a", "ü"])),
            }
        ),
        table := pa.table(
            {
                "n": [1, 2, 3],
                "b": [True] * 3,
                "c": pa.chunked_array(
                    [pa.array(part).dictionary_encode() for part in (["ü", None], ["a"])]
                ),
            }
        ),
        table.to_pandas(types_mapper=pd.ArrowDtype),
    ],
    ids=["pandas", "polars", "enum", "arrow", "pandas-arrow"],
)
def test_frames_bring_names_types_and_categories(frame):
    data = gw.DMatrix(frame, missing=0)
    assert (data.feature_names, data.feature_types) == (["n", "b", "c"], ["int", "i", "c"])
    names = dict(data.get_categories().to_arrow())["c"].to_pylist()
    assert [None if np.isnan(c) else names[int(c)] for c in cells(data)[:, 2]] == ["ü", None, "a"]
    with pytest.raises(gw.GradwoodError, match="enable_categorical"):
        gw.DMatrix(frame, enable_categorical=False)


def test_another_matrixs_categories_set_the_codes():
    first = gw.DMatrix(pd.DataFrame({"c": pd.Categorical(["a", "b", "c"])}))
    frame = pd.DataFrame({"c": pd.Categorical(["c", None])})
    assert_array_equal(cells(gw.DMatrix(frame, feature_types=first.get_categories())), [[2], [NAN]])


@pytest.mark.parametrize(
    "label",
    [
        pd.Series([1, 0]),
        pd.Series([1, 0], dtype="category"),
        pd.Series([True, False], dtype="boolean"),
        pd.DataFrame([1, 0]),
        pl.Series([1, 0]),
        pa.array([1, 0]),
        [[1], [0]],
    ],
    ids=lambda label: type(label).__name__,
)
def test_labels_come_from_any_kind_of_column(label):
    assert gw.DMatrix(np.ones((2, 1)), label).get_label().tolist() == [1, 0]


def test_fields_are_copied_in_and_out():
    label = np.ones(4, np.float32)
    data = gw.DMatrix(np.ones((4, 2)), label, base_margin=np.arange(8), qid=[3, 3, 3, 9])
    label[0] = data.get_label()[1] = 5
    assert data.get_label().tolist() == [1] * 4
    assert data.get_base_margin().shape == (4, 2)
    assert data.get_group().tolist() == [3, 1]
    assert data.get_group().tolist() == [3, 1]
    data.set_base_margin([])
    assert data.get_base_margin().size == data.get_weight().size == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": np.ones(3)}, "2-dimensional"),
        ({"data": [[1], [1, 2]]}, "rectangular"),
        ({"data": np.array([["1"]])}, "numbers"),
        ({"data": pd.DataFrame({"city": ["x"]})}, "'city' has type"),
        ({"data": pl.DataFrame({"city": ["x"]})}, "'city' has type"),
        ({"data": pd.DataFrame({"day": pd.to_datetime(["2024-01-01"])})}, "'day' has type"),
        ({"data": pd.DataFrame({"c": pd.Categorical([0.5])})}, "floating point"),
        ({"data": sparse.csr_matrix(([1], [7], [0, 1]), (1, 2))}, "malformed"),
        ({"data": "nowhere.txt?format=libsvm"}, "no file nowhere.txt"),
        ({"label": [1, NAN, 2]}, "Label contains NaN.*position 1"),
        ({"label": [1, 2]}, "Invalid size for `label`"),
        ({"label": ["a", "b", "c"]}, "label must be"),
        ({"label": pl.Series(["a", "b", "c"])}, "label must be numbers"),
        ({"weight": [1, -1, 1]}, "negative"),
        ({"base_margin": [1, 2]}, "base_margin"),
        ({"qid": [2, 1, 3]}, "falls at row 1"),
        ({"group": [1.5, 1.5]}, "whole numbers"),
        ({"feature_names": ["a"]}, "expected 2, got 1"),
        ({"feature_names": ["a", "a"]}, "unique"),
        ({"feature_names": ["a", "b<1"]}, "Rename 'b<1'"),
        ({"feature_types": ["q", "text"]}, "'text' is not"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(gw.GradwoodError, match=message):
        gw.DMatrix(**{"data": np.ones((3, 2)), **arguments})


@pytest.mark.parametrize("wrap", [np.asarray, sparse.csr_matrix])
def test_slices_saved_files_and_pickles_keep_everything(wrap, tmp_path):
    x = np.random.default_rng(0).integers(3, size=(6, 4)).astype(np.float32)
    data = gw.DMatrix(
        wrap(x), x[:, :2], weight=x[:, 2], feature_names=list("abcd"), feature_weights=x[0]
    )
    data.save_binary(tmp_path / "rows")
    rows, everything = [5, 0, 0, 3], slice(None)
    for other, kept in [
        (data.slice(rows), rows),
        (gw.DMatrix(tmp_path / "rows"), everything),
        (pickle.loads(pickle.dumps(data)), everything),
    ]:
        assert_array_equal(cells(other), cells(data)[kept])
        assert_array_equal(other.get_label(), x[kept, :2])
        assert_array_equal(other.get_weight(), x[kept, 2])
        assert_array_equal(dataset_of(other).fields["feature_weights"], x[0])
        assert other.feature_names == list("abcd")
    for outside in ([6], [-1], [0.5]):
        with pytest.raises(gw.GradwoodError, match="from 0 to 5"):
            data.slice(outside)


def test_text_files(tmp_path):
    path = tmp_path / "rows.txt"
    path.write_text("1 qid:7 1:0.5 3:2\n0 qid:7 2:0\n2 qid:4 1:1\n")
    expected = np.array([[NAN, 0.5, NAN, 2], [NAN, NAN, 0, NAN], [NAN, 1, NAN, NAN]])
    data = gw.DMatrix(f"{path}?format=libsvm")
    assert_array_equal(cells(data), expected)
    assert (data.get_label().tolist(), data.get_group().tolist()) == ([1, 0, 2], [2, 1])
    assert_array_equal(cells(gw.DMatrix(f"{path}?format=libsvm&indexing_mode=1")), expected[:, 1:])
    with pytest.raises(gw.GradwoodError, match="format=libsvm"):
        gw.DMatrix(path)

    path.write_text("1,0.5,\n0,2,3\n")
    data = gw.DMatrix(f"{path}?format=csv&label_column=0")
    assert_array_equal(cells(data), [[0.5, NAN], [2, 3]])
    assert data.get_label().tolist() == [1, 0]
    with pytest.raises(gw.GradwoodError, match="'lable_column'"):
        gw.DMatrix(f"{path}?format=csv&lable_column=0")


def test_cuts_are_kept_until_what_they_came_from_changes():
    data = gw.xgb.DMatrix(np.arange(100.0)[:, None], np.ones(100))
    cuts = dataset_of(data).cuts(4, 1)
    data.set_label(np.zeros(100))
    assert dataset_of(data).cuts(4, 1) is cuts
    data.set_weight(np.arange(100) ** 2)
    assert dataset_of(data).cuts(4, 1).thresholds(0)[0] > cuts.thresholds(0)[0]
    bounds, edges = data.get_quantile_cut()
    assert bounds.tolist() == [0, 5] and edges[0] == -np.inf and edges[-1] > 99
    coded = gw.xgb.DMatrix([[0, 0], [1, 1], [2, 1]], feature_types=["c", "c"])
    assert [part.tolist() for part in coded.get_quantile_cut()] == [[0, 3, 5], [0, 1, 2, 0, 1]]


@pytest.mark.parametrize("wrap", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("code", [-1, 0.5, 2**24])
def test_a_category_code_must_be_a_small_whole_number(wrap, code):
    data = gw.DMatrix(wrap(np.array([[0.5, 1], [0.5, code]])), feature_types=["q", "c"])
    with pytest.raises(gw.GradwoodError, match="categorical value in column 1"):
        dataset_of(data).cuts(256, 1)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_changed_apart_from_its_original(duplicate):
    data = gw.DMatrix(np.eye(2), [1, 2], feature_names=["a", "b"])
    other = duplicate(data)
    assert_array_equal(other.get_label(), [1, 2])

    other.set_info(label=[3, 4], weight=[5, 6], group=[2], feature_names=["c", "d"])

    assert_array_equal(other.get_label(), [3, 4])
    assert_array_equal(data.get_label(), [1, 2])
    assert (data.get_weight().size, data.get_group().size, data.feature_names) == (0, 0, ["a", "b"])
