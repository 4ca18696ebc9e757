"""A document's trees stored by column, since a call for each tree and key would be too slow."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from gradwood.boost.formats.base import Content
from gradwood.runtime.arrays import Array


@dataclass(slots=True)
class Ragged:
    """Arrays of one big-endian dtype. Array i is `buffer[starts[i] : stops[i]]`."""

    buffer: Content
    dtype: np.dtype[Any]
    starts: list[int]
    stops: list[int]
    sizes: list[int]  # in items

    @classmethod
    def split(cls, values: Array, sizes: list[int]) -> "Ragged":
        dtype = values.dtype.newbyteorder(">")
        bounds = [0, *accumulate(map(dtype.itemsize.__mul__, sizes))]
        return cls(values.astype(dtype).tobytes(), dtype, bounds[:-1], bounds[1:], sizes)

    def __getitem__(self, rows: slice) -> "Ragged":
        parts = self.starts[rows], self.stops[rows], self.sizes[rows]
        return Ragged(self.buffer, self.dtype, *parts)

    def __iter__(self) -> Iterator[Array]:
        return (np.frombuffer(chunk, self.dtype) for chunk in self.chunks())

    def chunks(self) -> list[Content]:
        buffer = self.buffer
        return [buffer[start:stop] for start, stop in zip(self.starts, self.stops, strict=True)]

    def joined(self) -> Array:
        return np.frombuffer(b"".join(self.chunks()), self.dtype)


@dataclass(slots=True)
class Records:
    """Objects that have the same keys."""

    size: int
    columns: "dict[str, Ragged | Records | list[Any]]"

    @classmethod
    def of(cls, objects: list[Any], depth: int = 1) -> "Records | list[Any]":
        """Return objects by column, to a depth, or as they are if they differ in their keys."""
        if not all(type(each) is dict and each.keys() == objects[0].keys() for each in objects):
            return objects
        columns = {key: [each[key] for each in objects] for key in objects[0]}
        return cls(
            len(objects),
            {
                key: cls.of(column, depth - 1) if depth else column
                for key, column in columns.items()
            },
        )

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, rows: slice) -> "Records":
        columns = {key: column[rows] for key, column in self.columns.items()}
        return Records(len(range(self.size)[rows]), columns)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for _, *row in zip(range(self.size), *self.columns.values(), strict=True):
            yield dict(zip(self.columns, row, strict=True))


@dataclass(slots=True)
class RecordBlocks:
    """A list of `size` objects to write. Each block is made when it is due, to reuse the memory."""

    size: int
    blocks: Iterator[Records]

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Records]:
        return self.blocks
