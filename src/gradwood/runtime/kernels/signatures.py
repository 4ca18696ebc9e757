"""The types of a kernel's arguments, worked out without Numba."""

from typing import Any

import numpy as np

#: Classes that share one compiled kernel, so that an np.int32 in place of an int compiles nothing.
_FAMILIES: list[tuple[Any, frozenset[type]]] = [
    (np.bool_, frozenset({bool, np.bool_})),
    (np.int64, frozenset({int, np.int8, np.int16, np.int32, np.int64, np.longlong})),
    (np.float64, frozenset({float, np.float64})),
]


class Signature:
    """Describes one call's arguments: arrays, numbers, and tuples of them.

    text      their types, as a key that any Python and NumPy spell in the same way
    writable  bit i is set if the i-th array is. Code that only reads an array takes either kind.
    expected  for each argument in turn, the classes that it may have, and then an array's dtype
    example   the arguments, with each number in the type that the kernel is compiled for
    """

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.writable, self._n_arrays = 0, 0
        self.expected: list[Any] = []
        self._words: list[str] = []
        self.example = tuple(map(self._add, arguments))
        self.text = " ".join(self._words)

    def _add(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            flags = value.flags
            layout = "C" if flags.c_contiguous else "F" if flags.f_contiguous else "A"
            self._words.append(f"{value.dtype.descr}{value.ndim}{layout}")
            self.expected += [frozenset({np.ndarray, np.memmap, type(value)}), value.dtype]
            self.writable |= flags.writeable << self._n_arrays
            self._n_arrays += 1
            return np.asarray(value)
        if isinstance(value, tuple):
            fields = getattr(value, "_fields", ())
            self._words.append(f"tuple{len(value)}{fields}")
            self.expected.append(frozenset({type(value)}))
            items = tuple(map(self._add, value))
            return type(value)(*items) if fields else items
        kind, classes = next(
            (family for family in _FAMILIES if isinstance(value, tuple(family[1]))),
            (type(value), frozenset()),
        )
        if not issubclass(kind, np.bool_ | np.integer | np.floating):
            raise TypeError(f"A kernel takes arrays, numbers and tuples, not {kind.__name__}.")
        self._words.append(np.dtype(kind).name)
        self.expected.append(classes | {type(value)})
        return kind(0)
