"""`fit` with a net, on every worker. The oracle is the same call in a group of one."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import gradwood as gw
from gradwood.nets.table import batches
from gradwood.runtime import workers
from gradwood.tables import load

FOLDER = Path(sys.argv[1])
TABLE = FOLDER / "table.parquet"
SETTINGS = {"net_epochs": 2, "net_width": 8, "net_depth": 2, "net_batch_size": 128}


def write_table():
    rng = np.random.default_rng(0)
    a, b, level = *rng.normal(size=(2, 1500)), rng.integers(60, size=1500)
    columns = {"a": a, "b": np.where(b > 2, np.nan, b), "level": [f"v{k}" for k in level]}
    y = np.sort(a + rng.normal(size=1500)) * 0.1 + a + level % 2
    pyarrow.parquet.write_table(
        pa.table({**columns, "w": rng.random(1500), "y": y}), TABLE, row_group_size=400
    )


class Crash(gw.loop.Callback):
    def __init__(self, step=None):
        self.step, self.first = step, None

    def on_step_begin(self, context):
        self.first = context.global_step if self.first is None else self.first
        if context.global_step == self.step:
            raise InterruptedError


def fit(folds=1, **keywords):
    settings = SETTINGS | {"folds": folds}
    model = gw.fit(TABLE, "y", model="net", weight="w", threads=1, set=settings, **keywords)
    return model.predict(TABLE)


def crash(path):
    with pytest.raises(InterruptedError):
        fit(checkpoint=path, checkpoint_every=0, callbacks=[Crash(15)])


def resumed(path):
    actual = fit(checkpoint=path, resume=True, callbacks=[watcher := Crash()])
    assert watcher.first == 15
    return actual


def check(group, tolerance):
    for folds in (2, 1):
        with workers.alone():
            expected = fit(folds)
        actual = fit(folds)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
        assert all((other == actual).all() for other in group.gather(actual))
    truth = pyarrow.parquet.read_table(TABLE)["y"].to_numpy()
    assert np.corrcoef(actual, truth)[0, 1] > 0.6

    crash(path := FOLDER / "together")
    np.testing.assert_array_equal(resumed(path), actual)
    with workers.alone():
        crash(path := FOLDER / f"alone-{group.rank}")
    np.testing.assert_allclose(resumed(path), expected, rtol=0, atol=tolerance)
    path.unlink(missing_ok=True)


if __name__ == "__main__":
    with gw.distributed() as group:
        group.on_first(write_table)
        check(group, tolerance=0)
        load._SMALL_CELLS = load._SMALL_CELLS_IN_FEW_ROWS = 0
        batches._CHUNK_CELLS = 2000
        check(group, tolerance=1e-3)
