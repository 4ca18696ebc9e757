"""The sections of the file, whose lines are `key=value`, and checked access to their numbers."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError

Section = dict[str, str]

_LAST_KEY = "pandas_categorical:"


class DamageError(GradwoodError):
    """The file is not as LightGBM writes one."""


class Sections(NamedTuple):
    header: Section
    trees: list[Section]
    trailer: str  # importances, parameters and pandas' categories


def split_sections(content: bytes) -> Sections:
    try:
        text = content.decode().replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise DamageError(f"byte {error.start} is not UTF-8") from None
    body, _, trailer = text.partition("\nend of trees\n")
    if not _is_whole(trailer, has_categories="\ncat_threshold=" in body):
        raise DamageError("it ends too soon")
    header, *trees = map(_section, body.split("\nTree="))
    if "tree_sizes" in header and (count := len(header["tree_sizes"].split())) != len(trees):
        raise DamageError(f"it declares {count} trees and has {len(trees)}")
    return Sections(header, trees, trailer)


def _is_whole(trailer: str, has_categories: bool) -> bool:
    """The names of categories come last, and without them integers would be taken for codes."""
    if f"\n{_LAST_KEY}" in trailer:
        return True
    _, end, rest = trailer.partition("\nend of parameters")
    if end:
        return not (rest.strip() and _LAST_KEY.startswith(rest.strip()))
    return "importances:" in trailer and not (has_categories or "\nparameters:" in trailer)


def _section(text: str) -> Section:
    return dict(line.partition("=")[::2] for line in text.split("\n"))


def count_in(section: Section, key: str, where: str = "the header") -> int:
    text = section.get(key, "")
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise DamageError(f"{where} has no count for {key}")
    return int(text)


def numbers_in(trees: Sequence[Section], key: str, sizes: Sequence[int], dtype: type) -> Array:
    """Return the trees' lists, joined. Tree i must have `sizes[i]` numbers, unless that is 0."""
    texts = [tree.get(key, "") for tree, size in zip(trees, sizes, strict=True) if size]
    if [text.count(" ") + 1 for text in texts] == [size for size in sizes if size]:
        try:
            with warnings.catch_warnings(action="error"):  # older NumPy only warns of a bad number
                values: Array = np.fromstring(" ".join(texts), dtype, sep=" ")
            if len(values) == sum(sizes) and not np.isnan(values).any():
                return values
        except (ValueError, DeprecationWarning):
            pass
    raise DamageError(f"a tree's {key} is not a list of as many numbers as it needs")
