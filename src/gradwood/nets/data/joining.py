"""Joining the outputs or targets of many batches into those of one large batch."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import rnn

from gradwood.runtime.errors import GradwoodError

#: For each batch, how many examples it has, if that is known.
Counts = Sequence[int | None]


def joined(parts: Sequence[Any], counts: Counts) -> Any:
    """Join arrays along their first axis and lists of examples end to end, however nested.

    Anything else, such as a number for each batch, becomes a list with an item for each batch.
    """
    parts = list(map(_as_joinable, parts))
    first = parts[0]
    if all(part is None for part in parts):
        return None
    if all(isinstance(part, Tensor | np.ndarray) for part in parts):
        return _joined_arrays(parts)
    if any(type(part) is not type(first) for part in parts):
        return list(parts)
    if isinstance(first, rnn.PackedSequence):
        sequences = [seq for part in parts for seq in rnn.unpack_sequence(part)]
        return rnn.pack_sequence(sequences, enforce_sorted=False)
    if isinstance(first, Mapping):
        if any(part.keys() != first.keys() for part in parts):
            raise GradwoodError("The batches have different keys. Give them all the same ones.")
        result = copy.copy(first) if isinstance(first, MutableMapping) else {}
        for key in first:
            result[key] = joined([part[key] for part in parts], counts)
        return result
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        names = [field.name for field in dataclasses.fields(first) if field.init]
        fields = {name: joined([getattr(part, name) for part in parts], counts) for name in names}
        return dataclasses.replace(first, **fields)
    if isinstance(first, tuple | list):
        if not hasattr(first, "_make") and _are_examples(parts, counts):
            return type(first)(item for part in parts for item in part)
        items = [joined(field, counts) for field in zip(*parts, strict=True)]
        return getattr(first, "_make", type(first))(items)
    return list(parts)


def count_of(*nests: Any) -> int | None:
    """Return a batch's number of examples, from the first nest that holds an array."""
    for nest in nests:
        for value in nest.values() if isinstance(nest, Mapping) else [nest]:
            if getattr(value, "ndim", 0) and not getattr(value, "is_nested", False):
                return len(value)
    return None


def _as_joinable(part: Any) -> Any:
    """Make an array of a Series, a frame or a range."""
    is_array = hasattr(part, "__array__") and hasattr(part, "__len__")
    is_foreign = is_array and not isinstance(part, Tensor | np.ndarray | str | bytes)
    return np.asarray(part) if is_foreign or isinstance(part, range) else part


def _joined_arrays(parts: Sequence[Any]) -> Any:
    library: Any = torch if isinstance(parts[0], Tensor) else np
    parts = [library.atleast_1d(part) for part in parts]
    if getattr(parts[0], "is_nested", False) or len({part.shape[1:] for part in parts}) == 1:
        return library.concatenate(parts)
    return [example for part in parts for example in part]  # each is padded to its own length


def _are_examples(parts: Sequence[Sequence[Any]], counts: Counts) -> bool:
    """Say whether sequences have an item for each example, and not one for each field."""
    if len({len(part) for part in parts}) > 1:
        return True
    lengths = [[_length(item) for item in part] for part in parts]
    if None not in counts:
        as_examples = [len(part) for part in parts] == list(counts)
        as_fields = any(list(field) == list(counts) for field in zip(*lengths, strict=True))
        if as_examples != as_fields:
            return as_examples
    items = [item for part in parts for item in part]
    if isinstance(parts[0], tuple):
        return all(isinstance(item, str | bytes | int | float) for item in items)
    are_ragged = any(len(set(sizes) - {None}) > 1 for sizes in lengths)
    return are_ragged or not any(isinstance(item, Tensor | np.ndarray) for item in items)


def _length(item: Any) -> int | None:
    return len(item) if isinstance(item, tuple | list) else count_of(item)
