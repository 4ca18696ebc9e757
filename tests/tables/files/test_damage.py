"""Input that is packed, damaged, changing or out of proportion, and the copies made of it."""

import bz2
import errno
import gzip
import io
import lzma
import os
import sys
import tempfile
import zipfile
from functools import partial

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from tables.table_helpers import columns_of, save_rows, write

from gradwood.runtime import scratch
from gradwood.runtime.errors import GradwoodError
from gradwood.tables import ReadOptions, ResultWriter, open_source, read_batches
from gradwood.tables.files import compression

FRAME = pd.DataFrame({"x": np.arange(20_000) + 0.5, "y": np.arange(20_000) % 7})
CSV = FRAME.to_csv(index=False).encode()
JSON = FRAME.to_json(orient="records", lines=True).encode()
SMALL = b"a,b\n1,x\n2,y\n"


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(out := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


def flipped(content, after):
    at = content.rindex(after) + len(after) - 1
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


PACKERS = {
    "gzip": gzip.compress,
    "gzip in parts": lambda it: gzip.compress(it[:7]) + gzip.compress(it[7:]),
    "gzip with padding": lambda it: gzip.compress(it) + bytes(4),
    "bz2": lambda it: bz2.compress(it[:7]) + bz2.compress(it[7:]),
    "xz": lzma.compress,
    "zstd": lambda it: pa.compress(it, "zstd", asbytes=True),
    "lz4": lambda it: pa.compress(it, "lz4", asbytes=True),
    "zip": lambda it: zipped({"d/": "", "d/t": it, "__MACOSX/d/._t": "x", "README.txt": "Hi"}),
}


@pytest.mark.parametrize("packer", PACKERS)
def test_packed_files_are_read_whole_or_refused(packer, tmp_path):
    content = PACKERS[packer](SMALL)
    assert columns_of(write(tmp_path, content)) == ({"a": ["1", "2"], "b": ["x", "y"]}, [])
    with pytest.raises(GradwoodError, match="cut off or damaged"):
        columns_of(write(tmp_path, content[:-9]))


def test_any_format_may_be_packed(tmp_path):
    for content in (
        FRAME[:3].to_parquet(),
        save_rows(tmp_path, ["yz", [0, 1]], ".xlsx").read_bytes(),
    ):
        assert columns_of(write(tmp_path, zipped({"t": content})))[0]["y"][0] == 0


def test_a_zip_of_several_tables_names_them(tmp_path):
    with pytest.raises(GradwoodError, match=r"'train\.csv', 'test\.csv'"):
        columns_of(write(tmp_path, zipped({"train.csv": SMALL, "test.csv": SMALL})))


@pytest.mark.parametrize(
    "content",
    [
        flipped(gzip.compress(CSV, 0), b"\n19000"),
        flipped(gzip.compress(CSV, 0), b"\n5.5,"),  # which would be blamed on the line
        flipped(gzip.compress(JSON, 0), b":19000"),
        flipped(gzip.compress(CSV[:99]) + gzip.compress(CSV[99:], 0), b"\n19000"),
        gzip.compress(CSV)[:-4],
        flipped(zipped({"t.csv": CSV}), b"\n19000"),
    ],
    ids=range(6),
)
def test_a_wrong_checksum_is_refused_before_any_row(content, tmp_path):
    with pytest.raises(GradwoodError, match="damaged"), open_source(write(tmp_path, content)) as it:
        next(read_batches(it, rows=10))


def test_checksums_of_parquet_and_workbooks(tmp_path):
    pq.write_table(
        pa.table({"word": ["alpha", "omega", "middle"]}),
        path := tmp_path / "a.parquet",
        compression=None,
        write_page_checksum=True,
    )
    with zipfile.ZipFile(save_rows(tmp_path, ["ab", [1, 98765]], ".xlsx")) as book:
        workbook = zipped({name: book.read(name) for name in book.namelist()})
    for content in (flipped(path.read_bytes(), b"middle"), flipped(workbook, b"98765")):
        with pytest.raises(GradwoodError, match="damaged"):
            columns_of(write(tmp_path, content))


def replace_file(path):
    os.replace(write(path.parent, path.read_bytes(), "new"), path)


def rewrite_file(path):
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"7", b"8"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns - 1))


@pytest.mark.parametrize("change", [lambda it: it.write_bytes(b""), rewrite_file, replace_file])
@pytest.mark.parametrize("content", [CSV, JSON, FRAME.to_parquet()], ids=range(3))
def test_a_file_that_changes_is_refused_and_leaves_no_output(content, change, tmp_path):
    path = write(tmp_path, content)
    with (
        pytest.raises(GradwoodError, match=r"data\.csv changed while"),
        ResultWriter(tmp_path / "out.csv") as out,
        open_source(path) as source,
    ):
        for table in read_batches(source, rows=5000):
            out.write({"x": table.column("x")})
            change(path)
    assert list(tmp_path.iterdir()) == [path]


def long_text(n_rows):
    return pa.DictionaryArray.from_arrays(np.zeros(n_rows, np.int32), ["x" * 100_000])


@pytest.mark.parametrize("form", ["text", "category", "list", "Feather"])
def test_a_dictionary_that_expands_to_gigabytes_is_refused(form, tmp_path):
    values = long_text(200_000)
    table = pa.table(
        {"s": pa.ListArray.from_arrays([0, 0, 200_000], values) if form == "list" else values}
    )
    if form == "Feather":
        with pa.ipc.new_file(tmp_path / "a", table.schema) as out:
            out.write(table)
    else:
        pq.write_table(table, tmp_path / "a", store_schema=form == "category")
    with pytest.raises(GradwoodError, match="limit of 500 MB"):
        columns_of(tmp_path / "a")


@pytest.mark.parametrize(
    "save",
    [
        partial(pyarrow.feather.write_feather, compression="zstd"),
        partial(pyarrow.orc.write_table, dictionary_key_size_threshold=1, compression="zstd"),
        partial(pq.write_table, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"),
    ],
)
def test_other_ways_to_repeat_text_have_the_same_limit(save, tmp_path, monkeypatch):
    text = ["x" * 10_000] * 1000
    save(pa.table({"s": text}), path := tmp_path / "a")
    assert columns_of(path)[0] == {"s": text}
    monkeypatch.setattr(compression, "MAX_EXPANDED_BYTES", 10**6)
    with pytest.raises(GradwoodError, match="expands past the limit"):
        columns_of(path)


def test_a_little_long_text_is_read(tmp_path):
    pq.write_table(pa.table({"s": long_text(9)}), tmp_path / "a", store_schema=False)
    assert columns_of(tmp_path / "a")[0] == {"s": ["x" * 100_000] * 9}


@pytest.mark.parametrize(
    "pack", [gzip.compress, lambda it: zipped({"t": it}, zipfile.ZIP_DEFLATED)]
)
def test_a_packed_file_may_not_expand_without_end(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "MAX_EXPANDED_BYTES", 10**5)
    assert len(columns_of(write(tmp_path, pack(CSV)))[0]["x"]) == len(FRAME)
    with pytest.raises(GradwoodError, match="expands past the limit"):
        columns_of(write(tmp_path, pack(b"a,b\n" + b"1,1\n" * 2 * 10**6)))


@pytest.mark.parametrize("far", ["Z1048576", "XFD1048576"])
def test_a_stray_cell_far_from_the_table_is_refused(far, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["a", "b"])
    book.active.append([1, 2])
    book.active[far].number_format = "0.0"  # a style alone takes no room
    book.create_sheet("Other")[far] = book["Other"]["A1"] = "x"
    book.save(path := tmp_path / "a.xlsx")
    assert columns_of(path)[0] == {"a": [1], "b": [2]}
    with pytest.raises(GradwoodError, match=r"row 1,048,576.*limit"):
        columns_of(path, sheet="Other")


def test_copies_have_no_names(tmp_path, monkeypatch):
    content = "a,b\r\n1,é\n  \n2,y\n".encode("cp1252")  # copied, decoded and made regular
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    with scratch.limited(None, tmp_path), open_source("-", ReadOptions("cp1252")) as source:
        for table in read_batches(source):
            assert table.column("b").to_pylist() == ["é", "y"]
            assert not list(tmp_path.iterdir())


def test_a_full_disk_is_blamed_on_the_folder_of_the_copy(tmp_path, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    path = write(tmp_path, bz2.compress(SMALL))
    with (
        scratch.limited(None, tmp_path),
        pytest.raises(GradwoodError, match=f"copy of .*data.csv in {tmp_path}: No space"),
    ):
        columns_of(path)


def test_duckdb_follows_the_memory_limit(tmp_path, monkeypatch):
    limits, connect = [], duckdb.connect

    def watched(config):
        connection = connect(config=config)
        limits.append(connection.sql("SELECT current_setting('memory_limit')").fetchall()[0][0])
        return connection

    monkeypatch.setattr(duckdb, "connect", watched)
    with scratch.limited(300 * 2**20):
        columns_of(write(tmp_path, SMALL))
    assert limits == ["300.0 MiB"]


def test_a_name_with_a_backslash_and_brackets_is_that_file(tmp_path):
    (tmp_path / "a").mkdir()
    write(tmp_path, "a,b\n9,z\n", "a/b[1].csv")
    assert columns_of(write(tmp_path, SMALL, "a\\b[1].csv"))[0]["a"] == ["1", "2"]
