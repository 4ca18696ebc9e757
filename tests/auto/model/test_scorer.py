"""Predicting stands apart from training, and a Scorer can be shared."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gradwood.auto.model.scorer import Messages, Reader

TRAINING_CODE = (
    *("auto.fit", "auto.checks", "auto.train", "auto.prepare"),
    *("boost.learner", "boost.trainable", "boost.engine.round", "trees.grow", "loop", "debug"),
)


def test_loading_and_predicting_import_no_training_code(shop, models, tmp_path):
    models["binary"].save(tmp_path / "m.gw")
    shop["binary"].to_csv(tmp_path / "t.csv", index=False)
    script = "import sys, gradwood; gradwood.load('m.gw').predict('t.csv'); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    modules = output.split()
    assert "gradwood.boost.predictor" in modules
    prefixes = tuple(f"gradwood.{package}." for package in TRAINING_CODE)
    assert [name for name in modules if f"{name}.".startswith(prefixes)] == []


def test_threads_share_a_reader_and_get_their_own_warnings_as_data(shop, models):
    model, table = models["regression"], shop["regression"][:8]
    expected = model.predict(table)
    reader = Reader(model._contents)

    def score(row):
        ((inputs, _),) = reader.batches(row, {}, messages := Messages())
        return model._contents.blend.predict(inputs.x).item(), messages.warnings

    rows = [table[index : index + 1] for index in range(8)] + [table[:1].assign(size=1e6)]
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(4) as pool:
        *usual, (_, unusual) = pool.map(score, rows)
    np.testing.assert_array_equal([value for value, _ in usual], expected)
    assert not any(messages for _, messages in usual)
    assert "'size' is far outside its training range" in unusual[0]
