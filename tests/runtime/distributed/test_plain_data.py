import dataclasses
import enum
import errno
import json
import os
import sys
import threading
from collections import Counter, OrderedDict, UserDict, namedtuple
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from gradwood.debug.record.blame import Blame, NonFiniteError
from gradwood.matrix.sparse import SparseRows
from gradwood.runtime.distributed import plain_data
from gradwood.runtime.errors import GradwoodError
from gradwood.trees.tree import NODE

Pair = namedtuple("Pair", "low high")
Colour = enum.Enum("Colour", "RED GREEN")


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    x: object


@dataclasses.dataclass
class Outputs(OrderedDict):
    """As Hugging Face's models return them: by key and by name."""

    logits: object


def sent(value):
    return plain_data.from_bytes(plain_data.to_bytes(value))


def received(value, monkeypatch):
    """As by a worker that has sent nothing of the kind."""
    message = plain_data.to_bytes(value)
    monkeypatch.setattr(plain_data, "_sent_classes", {})
    return plain_data.from_bytes(message)


GRID = np.arange(24).reshape(4, 6)
VALUES = [
    [None, True, -(2**80), -0.0, 5e-324, float("inf"), float("nan"), "é\ud83d\ude00\0", b"\xff"],
    {(1, "a"): {2.5}, None: frozenset({b""}), "tuple": [()], 3: OrderedDict(b=1, a=2)},
    {"plain": {"tuple": 1}, "nested": {"a": (1,), "b": {}}},
    [Counter("aab"), range(1, 9, 2), slice(None, 3), 1j, Decimal("3.10"), Path("a/b.csv")],
    [date(2020, 2, 29), datetime(2020, 1, 1, 0, 0, 0, 5, UTC), time(3), timedelta(-1, 2, 3)],
    [np.float32(0.1), np.float64(2), np.uint64(2**64 - 1), np.True_, np.str_(""), np.dtype("f2")],
    [GRID, GRID.T, GRID[::2, ::-3], GRID[:, 1], GRID[:0], np.array(3), GRID.astype(">u2")],
    [np.array(["a", "ßß"]), np.array(["a"], "T"), np.array([[None, (1, 2)]], object)],
    [np.array(["2020-01-01", "NaT"], "M8[s]"), np.ones(2, NODE).tolist(), GRID > 3],
    [Pair(1, [2]), Slotted(Pair(0, 1)), Colour.GREEN, UserDict(a=1)],
]


@pytest.mark.parametrize("value", VALUES, ids=range(len(VALUES)))
def test_values_arrive_as_from_a_pickle(value):
    assert repr(sent(value)) == repr(value)


def test_arrays_keep_their_layout_and_are_the_receivers_own():
    nodes = np.ones(3, NODE)
    columns, records = sent((np.asfortranarray(GRID), nodes))
    assert columns.flags.f_contiguous and columns.flags.writeable and columns.flags.aligned
    assert records.dtype == NODE and records.tobytes() == nodes.tobytes()


def test_arrow_arrays_and_types():
    words = pa.array(["x" * 1000] * 1000 + [None, "é"], pa.large_string())
    zoned = pa.array([1, None], pa.timestamp("ns", "Europe/Paris"))
    coded = [pa.array(list(letters)).dictionary_encode() for letters in ("aba", "c")]
    ordered = pa.dictionary(pa.int8(), pa.string(), ordered=True)
    chunked = pa.chunked_array(coded), pa.chunked_array([], pa.int8())
    for value in words[999:], words[:0], zoned, pa.nulls(2), ordered, *chunked:
        assert type(sent(value)) is type(value) and sent(value).equals(value)
    assert len(plain_data.to_bytes(words[999:])) < 2000


def test_tensors_and_a_nets_outputs():
    torch = pytest.importorskip("torch")
    grid = torch.arange(6.0).reshape(2, 3)
    dense = grid.T, grid[:0], grid[1, 1], grid[:1, 1], grid.bfloat16(), grid > 2, (grid * 1j).conj()
    for tensor in *dense, torch.nn.Parameter(grid), grid.to_sparse():
        torch.testing.assert_close(sent(tensor), tensor.detach(), rtol=0, atol=0)
    outputs = Outputs(grid)
    outputs["logits"] = grid
    outputs, shape, best = sent((outputs, grid.shape, grid.max(1)))
    assert type(outputs) is Outputs and outputs.logits.equal(grid) and outputs["logits"].equal(grid)
    assert type(shape) is torch.Size and best.indices.tolist() == [2, 2]


def test_our_records_and_refusals_need_no_registering(monkeypatch):
    rows = SparseRows(np.array([0, 1]), np.int32([2]), np.float32([0.5]), (1, 3))
    blame = Blame(phase="forward", operation="log", filename="net.py", lineno=3, reached="loss")
    full = OSError(errno.ENOSPC, "No space left", Path("a.gw"))
    full.strerror += ". Make room"
    full.lock, full.option = threading.Lock(), "out"
    refusals = NonFiniteError("NaN", blame), full, FileNotFoundError(2, "No", "b"), OSError("Odd.")
    record, *errors = received((rows, *refusals), monkeypatch)
    assert repr(record) == repr(rows)
    assert [(type(e), str(e)) for e in errors] == [(type(e), str(e)) for e in refusals]
    assert errors[0].blame == blame and vars(errors[1]) == {"option": "out"}
    assert repr(sent(pa.ArrowInvalid("Bad."))) == "ValueError('Bad.')"


@pytest.mark.parametrize("value", [len, lambda: 0, Pair, threading.Lock(), os, iter(())])
def test_what_is_not_data_is_refused_by_the_sender(value):
    with pytest.raises(GradwoodError, match="only plain data"):
        plain_data.to_bytes([value])


@pytest.mark.parametrize("kind", ["object", "error", "member"])
@pytest.mark.parametrize(
    "name",
    [
        "builtins:print",
        "builtins:type",
        "this:s",  # importing it would print
        "gradwood.__main__:main",
        "gradwood.runtime.files:Path",
        "gradwood.runtime.files:os.stat_result",
        "gradwood.runtime.workers:Workers",
        "gradwood.absent:Record",
        f"{__name__}:Pair",
    ],
)
def test_a_message_may_name_no_other_class(monkeypatch, kind, name):
    monkeypatch.setattr(plain_data, "_sent_classes", {})
    content = {"object": [name, None, {"dict": [[], []]}], "error": [name, {}], "member": [name, 1]}
    text, before = json.dumps({kind: content[kind]}).encode(), set(sys.modules)
    with pytest.raises(GradwoodError, match="not plain data"):
        plain_data.from_bytes(len(text).to_bytes(8) + text)
    assert not {"this", "gradwood.__main__"} & (set(sys.modules) - before)


def test_bytes_are_never_taken_for_pointers():
    message = plain_data.to_bytes(np.ones(1, "<i8")).replace(b'"<i8"', b'"|O8"')
    with pytest.raises(ValueError, match="OBJECT"):
        plain_data.from_bytes(message)
