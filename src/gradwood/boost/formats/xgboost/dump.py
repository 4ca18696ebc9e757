"""A model written out for people to read: as text, JSON or Graphviz dot, in XGBoost's layouts."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gradwood.boost.model.linear import LinearModel
from gradwood.boost.model.model import FEATURE_TYPES, BoostedModel
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, suggest
from gradwood.runtime.files import StrPath
from gradwood.trees.tree import LEAF, Tree


class FeatureMap:
    """The names and types that a dump gives to features.

    The types are `q` or `float` (a number), `int`, `i` (an indicator) and `c` (a category).
    """

    def __init__(self, names: Iterable[str] = (), types: Iterable[str] = ()) -> None:
        if isinstance(names, str | os.PathLike):
            raise TypeError("FeatureMap takes a list of names. For a file, use FeatureMap.load.")
        self._features: list[tuple[str, str]] = []
        names, types = list(names), list(types)
        if types and len(types) != len(names):
            raise GradwoodError(f"A feature map has {len(names)} names but {len(types)} types.")
        for index, name in enumerate(names):
            self.push_back(index, name, types[index] if types else "q")

    @classmethod
    def load(cls, path: StrPath) -> "FeatureMap":
        """Read lines of index, name and type, separated by tabs (or by spaces, if no tabs)."""
        fmap = cls()
        text = Path(path).read_text("utf-8-sig", errors="backslashreplace")
        for number, line in enumerate(text.split("\n"), 1):
            if not line.strip():
                continue
            try:
                parts = re.fullmatch(r"(\d{1,10})\s(.+)\s(\S+)", line.strip())
                if parts is None:
                    raise GradwoodError("Expected an index, a name and a type, separated by tabs.")
                fmap.push_back(int(parts[1]), parts[2].strip(), parts[3])
            except GradwoodError as error:
                raise GradwoodError(f"{os.fspath(path)}, line {number}: ", error) from None
        return fmap

    def push_back(self, index: int, name: str, type: str = "q") -> None:
        """Add the next feature. Indices count up from 0."""
        if index != len(self):
            raise GradwoodError(f"The next feature has index {len(self)}, not {index}.")
        if type not in FEATURE_TYPES:
            raise GradwoodError(
                f"Feature {name!r} has the type {type!r}. Use one of {', '.join(FEATURE_TYPES)}."
            )
        self._features.append((str(name), type))

    def __len__(self) -> int:
        return len(self._features)

    def name(self, index: int) -> str:
        return self._features[index][0]

    def type(self, index: int) -> str:
        return self._features[index][1]


def dump_model(
    model: BoostedModel,
    fmap: FeatureMap | StrPath | None = None,
    with_stats: bool = False,
    format: str = "text",
) -> list[str]:
    """Return one string for each tree, or one in all for a linear model.

    `format` is "text", "json" or "dot". Options for dot follow a colon, as a JSON object with any
    of `edge` (`yes_color`, `no_color`), `graph_attrs`, `condition_node_params` and
    `leaf_node_params`.
    """
    kind, _, options = format.partition(":")
    if kind not in ("text", "json", "dot") or (options and kind != "dot"):
        raise GradwoodError(f"Unknown dump format {format!r}: choose 'text', 'json' or 'dot'.")
    if isinstance(model.body, LinearModel):
        return [_linear(model.body.weights, kind)]
    if not isinstance(fmap, FeatureMap):
        fmap = FeatureMap.load(fmap) if fmap else FeatureMap()
    style = _dot_style(options)
    visits = (_visit(tree, model, fmap, with_stats) for tree in model.body.trees)
    if kind == "dot":
        return ["".join(_dot(nodes, style)) for nodes in visits]
    return ["".join((_text if kind == "text" else _json)(nodes)) for nodes in visits]


class _DumpedNode(NamedTuple):
    """A node as all formats describe it. A leaf has a `value`; an indicator, no condition."""

    number: int
    depth: int
    stats: dict[str, str]
    value: str = ""
    name: str = ""
    threshold: str = ""
    codes: tuple[str, ...] = ()
    yes: int = LEAF
    no: int = LEAF
    missing: int = LEAF
    children: tuple[int, ...] = ()

    @property
    def condition(self) -> str:
        if self.codes:
            return f":{{{','.join(self.codes)}}}"
        return f"<{self.threshold}" if self.threshold else ""


def _visit(
    tree: Tree, model: BoostedModel, fmap: FeatureMap, with_stats: bool
) -> Iterator[_DumpedNode]:
    """Yield the nodes depth first, left before right."""
    nodes, values = tree.nodes.tolist(), tree.values.tolist()
    stack = [(0, 0)]
    while stack:
        number, depth = stack.pop()
        left, right, feature, threshold, start, size, default_left, gain, cover = nodes[number]
        stats = {"cover": f"{cover:.9g}"} if with_stats else {}
        if left == LEAF:
            value = ", ".join(f"{each:.9g}" for each in values[number])
            yield _DumpedNode(
                number, depth, stats, value if len(values[number]) == 1 else f"[{value}]"
            )
            continue
        stack += (right, depth + 1), (left, depth + 1)
        stats = {"gain": f"{gain:.9g}", **stats} if with_stats else {}
        name, kind = name_and_type(feature, model, fmap)
        yes, no, missing = branches(left, right, default_left, size > 0, kind)
        codes, shown = tuple(map(str, tree.categories[start : start + size])), ""
        if not size and kind != "i":
            is_integer = kind == "int" and math.isfinite(threshold)
            shown = str(math.ceil(threshold)) if is_integer else f"{threshold:.9g}"
        yield _DumpedNode(
            number, depth, stats, "", name, shown, codes, yes, no, missing, (left, right)
        )


def branches(
    left: int, right: int, default_left: int, is_set: bool, feature_type: str
) -> tuple[int, int, int]:
    """Return the children that XGBoost calls yes, no and missing."""
    missing, present = (left, right) if default_left else (right, left)
    if is_set:
        return right, left, missing
    return (present, missing, missing) if feature_type == "i" else (left, right, missing)


def name_and_type(index: int, model: BoostedModel, fmap: FeatureMap) -> tuple[str, str]:
    if index < len(fmap):
        return fmap.name(index), fmap.type(index)
    name = model.features.names[index] if model.features.names else f"f{index}"
    return name, model.features.types[index] if model.features.types else "q"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _text(nodes: Iterable[_DumpedNode]) -> Iterator[str]:
    for node in nodes:
        if node.value:
            body = f"leaf={node.value}"
        else:
            # Escaped, so that no name can break a line or indent one.
            body = f"[{_quoted(node.name)[1:-1]}{node.condition}] yes={node.yes},no={node.no}"
            body += f",missing={node.missing}" if node.condition else ""
        stats = "".join(f",{key}={value}" for key, value in node.stats.items())
        indent = node.depth if node.value or node.condition else 0  # XGBoost's way with indicators
        yield "\t" * indent + f"{node.number}:{body}{stats}\n"


def _json_number(text: str) -> str:
    return text.replace("inf", "Infinity").replace("nan", "NaN")


def _json(nodes: Iterable[_DumpedNode]) -> Iterator[str]:
    def closings(inner: int, outer: int) -> Iterator[str]:
        return (f"\n{'  ' * depth}]}}" for depth in range(inner, outer, -1))

    depth = -1
    for node in nodes:
        if node.depth <= depth:
            yield from closings(depth, node.depth)
            yield ", \n"
        depth = node.depth
        stats = "".join(f', "{key}": {_json_number(value)}' for key, value in node.stats.items())
        yield f'{"  " * depth}  {{ "nodeid": {node.number}, '
        if node.value:
            yield f'"leaf": {_json_number(node.value)} {stats and stats + " "}}}'
            continue
        yield f'"depth": {depth}, "split": {_quoted(node.name)}, '
        if node.condition:
            shown = f"[{', '.join(node.codes)}]" if node.codes else _json_number(node.threshold)
            yield f'"split_condition": {shown}, '
        yield f'"yes": {node.yes}, "no": {node.no}'
        yield f', "missing": {node.missing}' if node.condition else ""
        yield f' {stats}, "children": [\n'
    yield from closings(depth, 0)


def _dot_style(options: str) -> dict[str, dict[str, Any]]:
    style: dict[str, dict[str, Any]] = {
        "edge": {"yes_color": "#0000FF", "no_color": "#FF0000"},
        "graph_attrs": {},
        "condition_node_params": {},
        "leaf_node_params": {},
    }
    try:
        given = json.loads(options or "{}")
    except ValueError:
        given = None
    if not isinstance(given, dict) or not all(isinstance(group, dict) for group in given.values()):
        raise GradwoodError(f"Options for dot must be JSON objects by name: {options}")
    for known, names in (style, given), (style["edge"], given.get("edge", {})):
        for name in names.keys() - known.keys():
            raise GradwoodError(f"Unknown option for dot: {name!r}.{suggest(name, known)}")
    return {key: group | given.get(key, {}) for key, group in style.items()}


def _dot_text(value: Any) -> str:
    """Graphviz gives a meaning to backslashes, and to entities such as &lt;."""
    text = re.sub(r"&(?=#?\w+;)", "&amp;", str(value))
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("\0", "")


def _dot_attributes(attributes: Mapping[str, Any]) -> list[str]:
    return [
        f'{key if key.isidentifier() else _quoted(key)}="{_dot_text(value)}" '
        for key, value in sorted(attributes.items())
    ]


def _dot(nodes: Iterable[_DumpedNode], style: dict[str, dict[str, Any]]) -> Iterator[str]:
    yield "digraph {\n    graph [ rankdir=TB ]\n"
    yield from (f"    graph [ {pair}]\n" for pair in _dot_attributes(style["graph_attrs"]))
    leaf_style = "".join(_dot_attributes(style["leaf_node_params"]))
    split_style = "".join(_dot_attributes(style["condition_node_params"]))
    for node in nodes:
        label = f"leaf={node.value}" if node.value else _dot_text(node.name) + node.condition
        label += "".join(f"\n{key}={value}" for key, value in node.stats.items())
        node_style = leaf_style if node.value else split_style
        yield f'\n    {node.number} [ label="{label}" {node_style}]\n'
        for child in node.children:
            # As in XGBoost, the colours mark the way of missing values, whatever their names say.
            is_default = child == node.missing
            is_yes = child == node.children[bool(node.codes)]
            answer = ("yes" if is_yes else "no") + (", missing" if is_default else "")
            colour = _dot_text(style["edge"]["yes_color" if is_default else "no_color"])
            yield f'    {node.number} -> {child} [label="{answer}" color="{colour}"]\n'
    yield "}"


def _linear(weights: Array, kind: str) -> str:
    if kind == "dot":
        raise GradwoodError("A linear model has no trees to draw. Dump it as 'text' or 'json'.")
    bias, slopes = (
        [f"{w:g}" for w in part.ravel().tolist()] for part in (weights[-1], weights[:-1])
    )
    if kind == "text":
        return "\n".join(["bias:", *bias, "weight:", *slopes, ""])
    lists = [_json_number(",\n".join(f"      {w}" for w in part)) for part in (bias, slopes)]
    return f'  {{ "bias": [\n{lists[0]}\n    ],\n    "weight": [\n{lists[1]}\n    ]\n  }}'
