"""A new kind of derived feature needs only a class and an entry in `KINDS`."""

from typing import NamedTuple

import numpy as np

from gradwood.auto.model.derived.features import KINDS, Derived
from gradwood.auto.model.derived.formula import Formula


class Powers(NamedTuple):
    features: tuple[int, ...]
    width = 2

    def compute(self, x):
        return x[:, self.features] ** [2, 3]

    def names(self, sources):
        return [f"{sources[0]}^2", f"{sources[0]}^3"]

    def to_json(self):
        return {"feature": self.features[0]}

    @staticmethod
    def to_arrays(of_kind):
        return {"powers": np.array([powers.features[0] for powers in of_kind])}

    @classmethod
    def from_arrays(cls, arrays):
        return [cls((int(index),)) for index in arrays.get("powers", ())]


def test_a_new_kind_is_computed_named_stored_and_attributed(monkeypatch):
    ratio = Formula((0, 1), ("/",))
    earlier_file = Derived(ratio).to_arrays()
    monkeypatch.setitem(KINDS, "powers", Powers)
    derived = Derived.from_arrays(Derived(Powers((1,)), ratio).to_arrays(), 2)

    assert derived.widen(np.array([[6, 2]], np.float32)).tolist() == [[6, 2, 3, 4, 8]]
    assert derived.names(["a", "b"]) == ["a / b", "b^2", "b^3"]
    assert derived.to_json()["powers"] == [{"feature": 1}]
    assert derived.attribute(np.array([1.0, 2, 10, 100, 1000]), 2).tolist() == [6, 1107]
    assert Derived.from_arrays(earlier_file, 2).names(["a", "b"]) == ["a / b"]
