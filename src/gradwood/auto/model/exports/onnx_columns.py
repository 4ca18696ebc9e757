"""The schema and the derived features as ONNX nodes, so that a graph takes the user's columns."""

from itertools import count
from typing import Any

import numpy as np

from gradwood.auto.data.encoder import Encoding
from gradwood.auto.model.derived.features import Derived
from gradwood.auto.model.derived.formula import Formula
from gradwood.auto.model.derived.target_encoding import TargetEncoding
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.tables import Column, Schema, open_source, read_table
from gradwood.tables.schema.kinds.categorical import CategoricalColumn
from gradwood.tables.schema.kinds.numeric import NumericColumn
from gradwood.tables.store.ranges import FLOAT32_MAX
from gradwood.tables.values.arrow import MISSING

_NAN = np.float32(np.nan)


class Graph:
    """Nodes under names that no column has."""

    def __init__(self, onnx: Any, taken: set[str]) -> None:
        self.onnx, self._taken, self._numbers = onnx, taken, count()
        self.nodes: list[Any] = []
        self.inputs: list[Any] = []

    def name(self, wanted: str) -> str:
        return self.name(f"{wanted}_") if wanted in self._taken else wanted

    def input(self, name: str, kind: str) -> str:
        element = getattr(self.onnx.TensorProto, kind)
        self.inputs.append(self.onnx.helper.make_tensor_value_info(name, element, ["rows", 1]))
        return name

    def add(self, operator: str, *operands: Any, out: str = "", **attributes: Any) -> str:
        """Add a node, and return its output's name. An operand that is no name is a constant."""
        names = [it if isinstance(it, str) else self._constant(it) for it in operands]
        out = self.name(out or f"{operator}:{next(self._numbers)}")
        self.nodes.append(self.onnx.helper.make_node(operator, names, [out], **attributes))
        return out

    def cast(self, operand: str, kind: str) -> str:
        return self.add("Cast", operand, to=getattr(self.onnx.TensorProto, kind))

    def look_up(self, operand: str, **table: Any) -> str:
        return self.add("LabelEncoder", operand, domain="ai.onnx.ml", **table)

    def _constant(self, value: Any) -> str:
        return self.add("Constant", value=self.onnx.numpy_helper.from_array(np.asarray(value)))


def features_from_columns(graph: Graph, encoding: Encoding, derived: Derived) -> str:
    """Add an input for each column, and return the matrix that the trees take."""
    features = [_feature(graph, column) for column in encoding.schema.columns if column.features]
    computed = []
    for each in derived:
        assert isinstance(each, Formula | TargetEncoding)
        sources = [features[index] for index in each.features]
        computed += [
            _formula(graph, each, sources)
            if isinstance(each, Formula)
            else _table(graph, each, sources)
        ]
    return graph.add("Concat", *features, *computed, axis=1)


def _feature(graph: Graph, column: Column) -> str:
    if type(column) is CategoricalColumn:
        return _category(graph, column)
    if type(column) is NumericColumn and not column.half:
        return _number(graph, column)
    kind = "float16" if column.is_numeric else column.kind
    cause = f"Column {column.name!r} is of the kind {kind}, which an ONNX graph can't encode. Use "
    advice = " and `transform`, or train with "
    raise GradwoodError(cause, Option("inputs", "matrix"), advice, Option("drop", column.name), ".")


def _number(graph: Graph, column: NumericColumn) -> str:
    given = values = graph.input(column.name, "DOUBLE")
    if column.offset:
        values = graph.add("Sub", values, column.offset)
    values = graph.cast(values, "FLOAT")
    for test, limit in (("Greater", FLOAT32_MAX), ("Less", -FLOAT32_MAX)):
        values = graph.add(
            "Where", graph.add(test, values, np.float32(limit)), np.float32(limit), values
        )
    for code in column.missing_values:
        operands = (graph.cast(given, "FLOAT"), np.float32(code)) if code % 1 else (given, code)
        values = graph.add("Where", graph.add("Equal", *operands), _NAN, values)
    return values


def _category(graph: Graph, column: CategoricalColumn) -> str:
    """List the spellings that programs and people commonly give, and ask the column for each."""
    variants = (str, str.lower, str.upper, str.title, str.capitalize, "{}.0".format)
    spellings = sorted({*MISSING, *(vary(it) for it in column.categories for vary in variants)})
    with open_source({column.name: spellings}) as source:
        codes = np.ravel(Schema((column,), (column.name,)).encode(read_table(source)))  # type: ignore[arg-type]
    unknown = len(column.categories) if column.bucket else -1
    codes = np.nan_to_num(codes, nan=-1).astype(np.int64)
    kept = np.flatnonzero(codes != unknown)
    found = graph.look_up(
        graph.input(column.name, "STRING"),
        keys_strings=[spellings[index] for index in kept],
        values_int64s=codes[kept].tolist(),
        default_int64=unknown,
    )
    return graph.add(
        "Where", graph.add("Less", found, np.int64(0)), _NAN, graph.cast(found, "FLOAT")
    )


def _formula(graph: Graph, formula: Formula, sources: list[str]) -> str:
    values = sources[0]
    for step, source in zip(formula.steps, sources[1:], strict=True):
        if isinstance(step, str):
            values = graph.add("Mul" if step == "*" else "Div", values, source)
        else:
            values = graph.add("Add", values, graph.add("Mul", source, np.float32(step)))
    return graph.add("Where", graph.add("IsInf", values), _NAN, values)


def _table(graph: Graph, table: TargetEncoding, sources: list[str]) -> str:
    """Number each feature's values from 2, with 1 for missing and 0 for any other."""
    key: Any = np.int64(0)
    keys: Array = np.zeros(len(table.keys), np.int64)
    for source, column in zip(sources, table.levels().T, strict=True):
        known = np.unique(np.append(column[~np.isnan(column)], np.float32(0)))  # never empty
        numbers = list(range(2, len(known) + 2))
        found = graph.look_up(
            source, keys_floats=known.tolist(), values_int64s=numbers, default_int64=0
        )
        found = graph.add("Where", graph.add("IsNaN", source), np.int64(1), found)
        key = graph.add("Add", graph.add("Mul", key, np.int64(len(known) + 2)), found)
        keys = keys * (len(known) + 2) + np.where(
            np.isnan(column), 1, np.searchsorted(known, column) + 2
        )
    listed, places = [*keys.tolist(), -1], list(range(len(keys) + 1))
    place = graph.look_up(key, keys_int64s=listed, values_int64s=places, default_int64=len(keys))
    values = np.vstack([table.values, np.zeros((1, table.width), np.float32)])
    return graph.add("Gather", values, graph.add("Squeeze", place, np.array([1], np.int64)))
