"""`fit` saves the same bytes on 1, 2 and 3 workers and from disk, for small and large tables."""

import numpy as np
import pytest
from distributed import fit_cases
from distributed.launching import launch

import gradwood as gw

N = 3000


def names(size=1):
    return [f"{regime} {name}.gw" for regime, own in fit_cases.chosen(size).items() for name in own]


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """Three uneven files. The last rows alone have one class and some of the towns."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng, row = np.random.default_rng(0), np.arange(N)
    a, b, c = rng.normal(size=(3, N))
    town, brand = rng.integers(55, size=N) + 5 * (row > 2500), rng.integers(60, size=N)
    signal = a - b + (town % 3 == 0) + (brand % 2) + rng.normal(size=N) / 2
    table = pa.table(
        {
            "a": pa.array(a, mask=rng.random(N) < 0.1),
            "b": b,
            "c": pa.array(c, mask=row < 1200),
            "town": pa.array([f"town {it}" for it in town], mask=rng.random(N) < 0.05),
            "brand": [f"brand {it}" for it in brand],
            "colour": rng.choice(["red", "green", "blue"], N),
            "week": (week := row // 40 + rng.integers(3, size=N)),
            "flag": pa.array(signal > 1, mask=rng.random(N) < 0.02),
            "amount": 10 * signal,
            "grade": np.where((row > 2500) & (signal > 2), 3, np.digitize(signal, [0, 1.5])),
            "noise": rng.normal(size=N),
            "weight": rng.random(N) * (rng.random(N) < 0.9),
            "shop": (row + rng.integers(60, size=N)) // 50,
            "search": row // 13,
            "half": row // 1600,
            "remark": [
                f"w{i % 11} to{j} x{k % 97}" for i, j, k in zip(town, brand, row, strict=True)
            ],
            "growth": row / 100 * (1 + town % 2) + signal,
            "partial": signal - 30 * (week == week.max()),
        }
    )
    folder = tmp_path_factory.mktemp("tables")
    for number, (start, stop) in enumerate([(0, 100), (100, 1900), (1900, N)]):
        pq.write_table(table[start:stop], folder / f"part-{number}.parquet", row_group_size=500)
    return folder


@pytest.fixture(scope="module")
def expected(tables, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    fit_cases.fit_all(tables, out, 10**6, threads=2)
    return out


def differing(expected, found, size=1):
    return [it for it in names(size) if (expected / it).read_bytes() != (found / it).read_bytes()]


@pytest.mark.parametrize("size", [2, 3])
def test_workers_save_the_bytes_of_one_process(tables, expected, tmp_path, size):
    launch(size, fit_cases.__file__, tables, tmp_path)
    assert not differing(expected, tmp_path, size)


def test_scratch_files_give_the_bytes_of_memory(tables, expected, tmp_path):
    fit_cases.fit_all(tables, tmp_path, 450, memory_limit=1)
    assert not differing(expected, tmp_path)


def test_both_regimes_learn_and_neither_learns_noise(expected):
    for name in names():
        facts = gw.load(expected / name).inspect()
        gain = 1 - facts["score"] / facts["constant_score"]
        if "stopped" in name:
            assert gain < 0.01 and facts["rounds"] < 20
        elif facts["metric"] != "ndcg@10":
            assert gain > 0.1, name
        assert ("suddenly" in str(facts["warnings"])) == ("ending" in name)
        assert ("stratified" in facts["validation"]) <= name.startswith("small")
