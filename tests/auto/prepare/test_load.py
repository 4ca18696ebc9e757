"""A table gives the same rows, schema and messages whole, in pieces and among workers."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from numpy.testing import assert_array_equal

from gradwood import fit
from gradwood.auto.data import query_shuffle
from gradwood.auto.data.encoder import read_labelled
from gradwood.auto.options.fit_options import FitOptions
from gradwood.auto.options.reading import open_table
from gradwood.auto.options.settings import read_settings
from gradwood.auto.prepare.load import load_training_data
from gradwood.matrix import shard
from gradwood.matrix.forms import to_dense
from gradwood.runtime import scratch
from gradwood.runtime.distributed import plain_data
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import Workers, joined
from gradwood.tables import load
from gradwood.tables.schema import categories
from gradwood.tables.store import distinct_count, spilled_table
from gradwood.tables.store.source import Source


class Threads(Workers):
    """Workers that are threads of this process, and send each other plain data."""

    def __init__(self, size):
        self.size, self.own = size, threading.local()
        self.barrier, self.sent = threading.Barrier(size, timeout=120), [None] * size

    @property
    def rank(self):
        return self.own.rank

    def gather(self, value):
        self.sent[self.rank] = plain_data.to_bytes(value)
        self.barrier.wait()
        values = list(map(plain_data.from_bytes, self.sent))
        self.barrier.wait()
        return values

    def add_up(self, integers):
        integers[:] = np.sum(self.gather(integers), axis=0)

    def run(self, job):
        def work(rank):
            self.own.rank = rank
            try:
                return job(rank)
            except GradwoodError as error:
                return str(error)
            except threading.BrokenBarrierError:
                return "left waiting"
            except BaseException:
                self.barrier.abort()
                raise

        with joined(self), ThreadPoolExecutor(self.size) as pool:
            # Each takes the caller's memory limit along, which is a context variable.
            jobs = [pool.submit(copy_context().run, work, rank) for rank in range(self.size)]
            return [it.result() for it in jobs]


@contextmanager
def in_pieces(rows):
    """Make every table large, with this many rows in a batch; None changes nothing."""
    limit = rows and 16 * 100 * rows  # a few arrays stay in memory, and the rest go to disk
    with pytest.MonkeyPatch.context() as patch, scratch.limited(limit):
        if rows is not None:
            patch.setattr(load, "_is_small", lambda *_: False)
            patch.setattr(load, "_MIN_BATCH_ROWS", rows)
            patch.setattr(load, "_MAX_BATCH_ROWS", rows)
            patch.setattr(spilled_table, "_PIECE_ROWS", rows + rows % 2)
            patch.setattr(shard, "_SPAN_ROWS", rows + 3)
            patch.setattr(query_shuffle, "_BLOCK_CELLS", 5 * rows)
        yield


def arrays_of(rows):
    arrays = {"x": to_dense(rows.take(np.arange(len(rows))).x), **rows.columns}
    return {name: np.array(values) for name, values in arrays.items() if name != "identities"}


def outcome(data, size=1, batch=None, valid=None, task=None, reading=None, **roles):
    """Return all that is said and all the arrays, or the refusal. `data` may depend on the rank."""
    given = {"table": None, "target": None, "task": task, "threads": 1, "reading": {}, **roles}
    options = FitOptions(**fit.__kwdefaults__ | given)

    def job(rank):
        with open_table(data(rank) if callable(data) else data, reading or {}, 1) as source:
            it = load_training_data(source, options, read_settings(options), {})
        rows, said = it.rows, [it.summary.notes, it.summary.warnings]
        if valid is not None:
            with open_table(valid, {}, 1) as source:
                rows, *said, _ = read_labelled(source, it.encoding, 1, shared=True)
        return (
            (it.encoding, said, rows.total),
            arrays_of(rows),
            rows.shard[1:],
            it.fingerprint,
        )

    with in_pieces(batch):
        results = Threads(size).run(job)
    if any(isinstance(result, str) for result in results):
        assert len(set(map(str, results))) == 1, results
        return results[0]
    agreed, shares, places, fingerprints = zip(*results, strict=True)
    assert all(it == agreed[0] for it in agreed) and len(set(fingerprints)) == 1
    if batch is None:
        np.testing.assert_equal(shares[-1], shares[0])
        shares = shares[:1]
    else:
        counts = [len(it["labels"]) for it in shares]
        assert list(places) == [(sum(counts[:rank]), sum(counts)) for rank in range(size)]
        owned = [query for it in shares for query in set(it.get("queries", ()))]
        assert len(owned) == len(set(owned))
    arrays = {name: np.concatenate([it[name] for it in shares]) for name in shares[0]}
    if "groups" in arrays:  # as each group's first row, since a large table's are hashes
        _, firsts, inverse = np.unique(arrays["groups"], return_index=True, return_inverse=True)
        arrays["groups"] = firsts[inverse]
    return agreed[0], arrays, fingerprints[0], [len(it["labels"]) for it in shares]


def assert_same(found, expected, places=True):
    def said(it):
        text = repr(it if isinstance(it, str) else it[0])
        return text if places else re.sub(r"(?:(?:line|row) \d+ of )?(?:the table|/\S+)", "", text)

    assert said(found) == said(expected)
    if not isinstance(expected, str):
        np.testing.assert_equal(found[1], expected[1])


def untidy_columns(rng, n):
    """Columns of text whose meaning turns on a few cells, anywhere among the rest."""

    def with_rare(cells, *rare):
        cells = list(map(str, cells))
        for cell in rare:
            cells[rng.integers(n)] = cell
        return cells

    def days(form):
        return [form.format(*rng.integers(1, 13, 2)) for _ in range(n)]

    whole, decimals = rng.integers(100, size=n), rng.normal(size=n).round(4)
    thousands = [f"{value:,}" for value in rng.integers(1000, 9999, n)]
    return {
        "decimals": with_rare(decimals, "NA", "inf"),
        "worded": with_rare(decimals, "unknown", "-"),
        "wordy": with_rare(whole, *"abcdefghijklmnop"),
        "codes": with_rare(whole, "007"),
        "nearly whole": with_rare(whole, "2.5"),
        "late": [""] * (n - 2) + ["a", "b"],
        "early": ["1", "2"] + ["NA"] * (n - 2),
        "nearly constant": with_rare([4] * n, "5"),
        "constant": ["k"] * n,
        "empty": [""] * n,
        "category": with_rare(rng.choice(["red", " red", "blue"], n), "Red", "rare"),
        "commas": with_rare(thousands, "1,5"),
        "thousands": with_rare(thousands, "1,234.5"),
        "percent": with_rare(whole, "5%"),
        "month first": with_rare(days("{}/{}/2024"), "12/25/2024", "never"),
        "day first": with_rare(days("{}/{}/2024"), "25/12/2024 10:30"),
        "date": with_rare(days("2024{:02}{:02}"), ""),
        "order_date": with_rare(days("2024{:02}{:02}"), "20241399"),
        "id": with_rare(range(n)),
        "row": with_rare(rng.permutation(n)),
        "serial": [*map(str, range(n - 1)), "0"],
        "step": with_rare(range(10**9, 10**9 + n)),
        "name": [f"person {at}" for at in rng.permutation(n)],
        "sometimes": with_rare(thousands, *["0,5", "0.5"][: rng.choice([1, 1, 1, 1, 1, 2])]),
    }


def untidy_table(seed, n=150, width=8):
    rng = np.random.default_rng(seed)
    every = untidy_columns(rng, n)
    names = np.roll(list(every), -seed * width)[:width]
    labels = [
        [*rng.choice(["no", "yes", ""], n - 1), "maybe"],
        [*map(str, rng.integers(2, size=n - 1)), "0.5"],
        [f"{value},5" if value else "NA" for value in rng.integers(30, size=n)],
        ["NA"] * (n // 2) + list(map(str, rng.integers(3, size=n - n // 2))),
    ][seed % 4]
    return pa.table(
        {
            **{str(name): every[name] for name in names},
            "w": list(map(str, rng.random(n).round(5))),
            "g": rng.choice(["", *(f"g{at}" for at in range(20))], n),
            "t": [f"{day}/1/2024" for day in rng.integers(1, 15, n)],
            "y": labels,
        }
    )


def cut(rows, rng, count):
    ends = [0, *np.sort(rng.integers(len(rows) + 1, size=count - 1)), len(rows)]
    return [rows[start:stop] for start, stop in pairwise(ends)]


def saved(folder, parts, suffix="csv"):
    folder.mkdir()
    for at, part in enumerate(parts):
        if suffix == "csv":
            pyarrow.csv.write_csv(part, folder / f"{at}.csv")
        else:
            pyarrow.parquet.write_table(part, folder / f"{at}.parquet", row_group_size=37)
    return str(folder / f"*.{suffix}")


ROLES = {"target": "y", "weight": "w", "split_by": "g", "time": "t"}


@pytest.mark.parametrize("seed", [0, 1, 2, 7])
def test_an_untidy_csv_is_read_alike_in_any_pieces_files_and_workers(tmp_path, seed):
    rows, rng = untidy_table(seed), np.random.default_rng(seed)
    one = saved(tmp_path / "one", [rows])
    many = saved(tmp_path / "many", [*cut(rows, rng, 3), rows[:0]])
    expected = outcome(one, **ROLES)
    assert isinstance(expected, tuple) or "is ambiguous" in expected  # its one clue had no label
    fingerprints = set()
    for data, size in ((one, 1 + seed % 2), (many, 3 - seed % 2)):
        found = outcome(data, size, int(rng.integers(12, 60)), **ROLES)
        assert_same(found, expected, places=data is one)
        fingerprints.add(isinstance(found, str) or found[2])
    assert len(fingerprints) == 1
    assert_same(outcome(many, 2 + seed % 2, **ROLES), expected, places=False)


@pytest.mark.parametrize("seed", range(3))
def test_frames_on_several_workers_are_read_like_one_frame(seed):
    rows, rng = untidy_table(seed + 9), np.random.default_rng(seed)
    expected, parts = outcome(rows, **ROLES), cut(rows, rng, 2)
    parts.insert(seed, pa.table({name: [] for name in reversed(rows.column_names)}))
    if seed == 0:
        parts[0] = parts[0].select(rows.column_names)  # the first worker's order of columns holds
    for batch in (None, 31):
        assert_same(outcome(parts.__getitem__, 3, batch, **ROLES), expected)


def typed_table(n=300):
    rng = np.random.default_rng(0)
    return pa.table(
        {
            "x": pa.array(rng.normal(size=n), mask=rng.random(n) < 0.1),
            "n": rng.integers(50, size=n),
            "c": pa.array([*rng.choice(["a", "b", None], n - 1), "z"]),
            "flag": rng.random(n) < 0.5,
            "day": pa.array(rng.integers(19_000, 19_900, n).astype("datetime64[D]")),
            "y": [*rng.integers(2, size=n - 1), 2],
        }
    )


def test_parquet_csv_and_frames_give_the_same_rows(tmp_path):
    rows, rng = typed_table(), np.random.default_rng(1)
    expected = outcome(rows, target="y", task="multiclass")
    assert expected[0][0].label.classes == (0, 1, 2)
    assert_array_equal(expected[1]["x"][:, 0], np.float32(rows["x"].to_numpy()))
    one = saved(tmp_path / "one", [rows], "parquet")
    many = saved(tmp_path / "many", [rows[:0], *cut(rows, rng, 4)], "parquet")
    text = saved(tmp_path / "text", cut(rows, rng, 2))
    for data, size, batch in ((one, 3, 20), (many, 2, 50), (many, 3, None), (text, 3, 64)):
        found = outcome(data, size, batch, target="y", task="multiclass")
        assert_same(found, expected)
        assert found[2] == expected[2]
    assert outcome(one, 3, 20, target="y")[3] == [100, 100, 100]


def test_the_fingerprint_tells_any_change():
    rows = typed_table()
    changed = [
        rows.take([1, 0, *range(2, len(rows))]),
        rows.set_column(1, "n", pa.array(rows["n"].to_numpy() + (np.arange(len(rows)) == 7))),
        rows.set_column(2, "c", pa.array([it and it * 2 for it in rows["c"].to_pylist()])),
        rows.set_column(5, "y", pa.array([2, *rows["y"].to_pylist()[1:]])),
    ]
    assert len({outcome(it, target="y")[2] for it in (rows, *changed)}) == 5


def test_each_worker_reads_only_its_own_files(tmp_path, monkeypatch):
    rows, read, real = typed_table(), [], Source.read_part
    data = saved(tmp_path / "parts", [rows[at : at + 50] for at in range(0, 300, 50)])
    monkeypatch.setattr(Source, "read_part", lambda *args: read.append(args[1]) or real(*args))
    assert outcome(data, 3, 30, target="y")[3] == [100, 100, 100]
    assert sorted(read) == list(range(6))


@pytest.mark.parametrize("scattered", [False, True])
def test_queries_stay_whole_across_files_and_workers(tmp_path, scattered):
    rng, n = np.random.default_rng(2), 200
    ids = rng.integers(25, size=n) if scattered else np.sort(rng.integers(25, size=n))
    columns = {"x": np.arange(n) / 8, "q": [f"q{it}" for it in ids], "w": ids + 1}
    rows = pa.table({**columns, "t": rng.random(n), "y": rng.choice([0, 1, 2, None], n)})
    data = saved(tmp_path / "parts", cut(rows, rng, 4), "parquet")
    roles = {"target": "y", "query": "q", "weight": "w", "time": "t"}
    expected = outcome(data, **roles)
    origins = (expected[1]["x"][:, 0] * 8).astype(int)
    assert np.count_nonzero(np.diff(ids[origins])) + 1 == len(set(ids[origins]))
    assert_array_equal(expected[1]["times"], rows["t"].to_numpy()[origins])
    for size, batch in ((1, 9), (2, 40), (3, 13)):
        assert_same(outcome(data, size, batch, **roles), expected)


def test_libsvm_files_stay_sparse_and_whole(tmp_path):
    rng = np.random.default_rng(3)
    lines = [
        f"{rng.integers(3) if at % 11 else 'nan'} qid:{at // 7} "
        + " ".join(f"{index}:{rng.random():.3f}" for index in rng.permutation(9 + at // 30)[:3])
        for at in range(120)
    ]
    for at in range(4):
        (tmp_path / f"{at}.txt").write_text("\n".join(lines[30 * at : 30 * at + 30]))
    for data, task in ((tmp_path / "*.txt", None), (tmp_path / "3.txt", "regression")):
        expected = outcome(data, task=task)
        assert expected[0][0].label.task == (task or "ranking")
        for size, batch in ((1, 10), (3, 10), (2, None)):
            assert_same(outcome(data, size, batch, task=task), expected)


def test_given_held_out_rows_are_read_by_the_whole_column(tmp_path):
    rng = np.random.default_rng(4)
    columns = {"x": list(map(str, rng.integers(9, size=90))), "y": rng.choice(["a", "b"], 90)}
    training = saved(tmp_path / "training", [pa.table({**columns, "c": ["u", "v"] * 45})])
    later = {"x": ["1,234"] * 89 + ["1,5"], "c": list("uvwxyz" * 15), "y": list("abc" * 29 + "aaa")}
    valid = saved(tmp_path / "valid", cut(pa.table(later), rng, 3))
    expected = outcome(training, valid=valid, target="y")
    assert expected[1]["x"][0, 0] == np.float32(1.234)
    assert "unseen in training" in str(expected[0])
    for size in (1, 3):
        assert_same(outcome(training, size, 11, valid=valid, target="y"), expected)


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        (
            "w",
            "-1",
            r"weight='w' needs a number of 0 or more, but see line 8 of \S+2.csv \(1 row",
        ),
        ("w", "heavy", r"Column 'w' has 'heavy' on line 8 of \S+2.csv, which is not a number"),
        ("y", "inf", r"The target 'y' is infinite on line 8 of \S+2.csv"),
        ("day", "12/25/2024", r"does not fit the date '12/25/2024' on line 8 of \S+2.csv"),
        ("day", "1,2", r"Line 8 of \S+2.csv is ragged"),
    ],
)
def test_every_worker_names_the_file_column_and_line_of_a_fault(tmp_path, column, cell, message):
    for part in range(3):
        rows = [{"day": f"{at + 1}/1/2024", "w": "1", "y": f"{at}.5"} for at in range(30)]
        if part == 2:
            rows[6][column] = cell
        lines = ["day,w,y", *(",".join(row.values()) for row in rows)]
        (tmp_path / f"{part}.csv").write_text("\n".join(lines))
    assert re.search(message, outcome(tmp_path / "*.csv", 3, 16, target="y", weight="w"))


def test_workers_with_different_tables_are_refused(tmp_path):
    rows = typed_table()
    assert "only one of them has 'x'" in outcome(
        [rows, rows.drop(["x"])].__getitem__, 2, target="y"
    )
    paths = [saved(tmp_path / str(size), [rows[:size]]) for size in (20, 30)]
    assert "find different files" in outcome(paths.__getitem__, 2, target="y")
    assert "cannot share standard input" in outcome("-", 2, target="y")


def test_of_too_many_categories_the_commonest_are_kept(monkeypatch):
    monkeypatch.setattr(categories, "MAX_CATEGORIES", 10)
    rng = np.random.default_rng(5)
    common = [f"common{at}" for at in range(10)]
    cells = rng.permutation(common * 20 + [f"rare{at}" for at in range(100)] * 2)
    rows = pa.table({"c": cells, "name": [f"n{at}" for at in range(400)], "y": rng.random(400)})
    expected = outcome(rows, target="y")
    column, name = expected[0][0].schema.columns
    assert column.categories == tuple(common) and name.reason == "it is an identifier"
    assert_array_equal(expected[1]["x"][:, 0] == 10, np.char.startswith(cells, "rare"))
    assert "commonest are kept" in str(expected[0][1])
    assert_same(outcome(cut(rows, rng, 2).__getitem__, 2, 64, target="y"), expected)


def test_tallies_count_different_values_in_fixed_memory():
    for count in (0, 1000, 300_000):
        text = pa.array(np.arange(count)).cast(pa.large_string())
        hashed = distinct_count.of_text(text)
        assert_array_equal(distinct_count.of_text(text[7:]), hashed[7:])
        whole = distinct_count.DistinctSketch.of(hashed)
        assert whole.n_distinct == pytest.approx(count, rel=0.02 * (count > 1000))
        assert len(whole.hashes) <= distinct_count.MAX_COUNTED + 1 and not whole.repeated.any()
        np.testing.assert_equal(
            distinct_count.DistinctSketch.of(hashed[9:]).merge(
                distinct_count.DistinctSketch.of(hashed[:9])
            ),
            whole,
        )
        assert whole.merge(whole).repeated.all()
    alike = ["", "\0", "a" * 8, "a" * 9, "a" * 8 + "b", "b" + "a" * 8, "é"]
    assert len(set(distinct_count.of_text(pa.array(alike)))) == len(alike)


def test_a_scratch_folder_that_cannot_be_written_is_named(tmp_path):
    data = saved(tmp_path / "parts", [typed_table()])
    with scratch.limited(None, tmp_path / "absent"):
        assert re.search(r"Could not keep .*absent", outcome(data, 2, 20, target="y"))
