"""A new kind of column needs one class and one entry in the registry."""

import json
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow.compute as pc
import pytest
from numpy.testing import assert_array_equal
from tables.table_helpers import score, train

from gradwood.runtime.errors import GradwoodError
from gradwood.tables import Drift, Feature, Label, Schema
from gradwood.tables.schema.drift import Shift
from gradwood.tables.schema.kinds.categorical import CategoricalColumn
from gradwood.tables.schema.kinds.registry import KINDS
from gradwood.tables.values.arrow import floats


def count_words(cells):
    return floats(pc.count_substring(cells.text, " ")) + 1


@dataclass(frozen=True, kw_only=True)
class PhraseColumn(CategoricalColumn):
    """A category and also text, whose second feature is its number of words."""

    kind = "phrase"

    max_words: int = 0

    @classmethod
    def infer(cls, context):
        if context.form != "text" or not context.scan.any(lambda cells: count_words(cells) > 2):
            return None
        context.note("holds phrases.")
        longest = max(context.scan.over(count_words)(np.nanmax))
        return cls.from_json(super().infer(context).to_json() | {"max_words": int(longest)})

    @cached_property
    def features(self):
        return *super().features, Feature(f"{self.name}.words", self.name)

    def encode(self, piece, out, drift):
        super().encode(piece, out, drift)
        words = count_words(piece.cells)
        out[:, 1] = words[piece.cells.distinct.rows]
        if drift is not None and (longer := words > self.max_words).any():
            shift = Shift(9, self.name, "is longer in $count of $total: $examples.")
            drift.count_cells(shift, piece.cells, longer)

    def describe(self):
        return f"{super().describe()}; up to {self.max_words} words"


@pytest.fixture
def phrases():
    KINDS.insert(KINDS.index(CategoricalColumn), PhraseColumn)
    yield train({"said": ["not at all", "yes", None] * 2, "town": [*"ab"] * 3, "n": range(6)})
    KINDS.remove(PhraseColumn)


def test_a_new_kind_is_inferred_and_encoded(phrases):
    assert phrases.schema.kinds == {"said": "phrase", "town": "categorical", "n": "numeric"}
    assert [it.name for it in phrases.schema.features] == ["said", "said.words", "town", "n"]
    assert phrases.notes == "Column 'said' holds phrases."
    assert phrases.schema.columns[0].describe().endswith("2 missing; up to 3 words")
    assert_array_equal(phrases.x[:3], [[0, 3, 0, 0], [1, 1, 1, 1], [np.nan, np.nan, 0, 2]])


def test_a_new_kind_is_stored_and_checked(phrases):
    record = json.loads(json.dumps(phrases.schema.to_json()))
    assert Schema.from_json(record) == phrases.schema
    record["columns"][0]["max_words"] = "3"
    with pytest.raises(GradwoodError, match=r"damaged.*max_words"):
        Schema.from_json(record)


def test_a_new_kind_reports_its_own_drift(phrases):
    table = {"said": ["yes", "a b c d", "a b c d"], "town": [*"aba"], "n": [1, 2, 3]}
    assert_array_equal(score(phrases.schema, table, drift := Drift(), rows=2)[:, 1], [1, 4, 4])
    unseen, longer = drift.warnings()
    assert "categories unseen" in unseen
    assert longer == "Column 'said' is longer in 2 of 3 rows: 'a b c d'."


def test_the_keys_keep_the_order_of_the_format():
    numbers = [f"{at},5 kg" for at in range(30)] + ["unknown", "-999,0 kg"]
    days = [f"{at % 28 + 1}/01/2024" for at in range(30)] + ["unknown", None]
    number, date = train({"x": numbers, "d": days}).schema.to_json()["columns"]
    start = ["name", "kind", "missing", "low", "high"]
    assert list(number) == [*start, "decimal", "unit", "missing_values", "missing_words"]
    assert list(date) == [*start, "offset", "date_order", "parts", "missing_words"]


@pytest.mark.parametrize(
    "damage",
    [
        {"kind": ["numeric"]},
        {"kind": "numeric", "low": float("nan")},
        {"kind": "numeric", "high": 10**400},
        {"kind": "numeric", "missing_values": [float("inf")]},
        {"kind": "numeric", "decimal": ".\n"},
        {"kind": "numeric", "duration": "h"},
        {"kind": "datetime", "date_order": "ydm"},
        {"kind": "categorical", "categories": [1]},
        {"kind": "categorical", "categories": ["a"], "ranks": [0, 1]},
        {"kind": "categorical", "unseen_share": 2},
    ],
)
def test_each_kind_checks_its_record(damage):
    record = {"version": 2, "columns": [{"name": "x"} | damage], "layout": ["x"]}
    with pytest.raises(GradwoodError, match="schema is damaged"):
        Schema.from_json(record)


@pytest.mark.parametrize(
    "damage", [{"classes": ["a", 1]}, {"classes": [True, 2]}, {"task": "count"}, {"decimal": ";"}]
)
def test_a_label_checks_its_record(damage):
    record = Label("y", "binary", (0, 1.5)).to_json()
    assert Label.from_json(record).classes == (0, 1.5)
    with pytest.raises(GradwoodError, match="label is damaged"):
        Label.from_json(record | damage)


def test_a_bug_in_a_kind_is_not_called_damage(monkeypatch):
    record = train({"x": [*"ab"]}).schema.to_json()
    monkeypatch.setattr(CategoricalColumn, "from_json", lambda: None)
    with pytest.raises(TypeError):
        Schema.from_json(record)


def test_encoding_does_not_import_inference():
    code = (
        "import sys; from gradwood.tables import Label, Schema, open_source, read_batches; "
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    modules = {name.removeprefix("gradwood.tables.schema.") for name in loaded}
    assert "encode" in modules and not modules & {"infer", "target_inference", "migration"}
