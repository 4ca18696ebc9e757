"""Users' arrays that are already on the GPU, and the little that the host must learn of them."""

import math
import sys
from functools import cached_property
from typing import Any

import numpy as np
from numba import cuda

from gradwood.runtime.arrays import Array, S
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels.intrinsics import last_not_above
from gradwood.trees.cuda.compiling import MAX_BLOCKS, THREADS, Kernel, from_cpu
from gradwood.trees.cuda.memory import DeviceArray, empty, upload
from gradwood.trees.cuda.on_device import OnDevice

_last_not_above = from_cpu(last_not_above)

_RANGE_THREADS = MAX_BLOCKS * THREADS
_SAMPLE_ROWS = THREADS**2


def borrow(data: Any) -> DeviceArray:
    """View a CuPy array or a CUDA tensor, once the work that fills it is done."""
    if _is_from("torch", "Tensor", data):
        data = _plain(data)
        # Its interface names no stream.
        sys.modules["torch"].cuda.current_stream(data.device).synchronize()
    device = getattr(data, "device", None)
    number = getattr(device, "index", getattr(device, "id", None))
    if isinstance(number, int) and number != (in_use := int(cuda.get_current_device().id)):
        raise GradwoodError(
            f"The data is on GPU {number}. Move it to GPU {in_use}, which is in use."
        )
    view = cuda.as_cuda_array(data)
    view.stream = 0  # it has waited for the owner's stream, which may not live as long
    if view.dtype.kind not in "biuf":
        raise GradwoodError(f"An array on the GPU must hold real numbers, not {view.dtype}.")
    if min(view.strides, default=0) < 0:
        raise GradwoodError("An array on the GPU must not be a reversed view. Pass a copy of it.")
    return view


def download(data: Any) -> Array:
    """Return a copy on the host. Numba's own would also copy the gaps in a strided view."""
    if _is_from("torch", "Tensor", data):
        return _plain(data).cpu().numpy()
    return data.get() if _is_from("cupy", "ndarray", data) else borrow(data).copy_to_host()


def _is_from(library: str, kind: str, data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get(library), kind, ()))


def _plain(tensor: Any) -> Any:
    """Return a tensor that wants no gradients, of a type that NumPy has."""
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided:
        raise GradwoodError("A tensor on the GPU must be dense. Pass its to_dense().")
    narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return tensor.detach().float() if narrow else tensor.detach()


def as_type_of(result: DeviceArray, like: Any) -> Any:
    """Return a device array as the same type as `like`, without copying it."""
    cuda.synchronize()  # the user's streams don't wait for ours
    if _is_from("torch", "Tensor", like):
        return sys.modules["torch"].as_tensor(result, device=like.device)
    return sys.modules["cupy"].asarray(result) if _is_from("cupy", "ndarray", like) else result


class DeviceMatrix(OnDevice):
    """Float32 features with NaN for missing. An array that is already so is used in place."""

    def __init__(self, data: Any, missing: float | None = None) -> None:
        self.source, self.cells = data, borrow(data)
        self.shape = tuple(self.cells.shape)
        self.size = math.prod(self.shape)
        if len(self.shape) != 2:
            raise GradwoodError(
                f"The data has shape {self.shape}. Please reshape it into a 2-dimensional matrix "
                "of rows by features."
            )
        marker = np.float32(np.nan if missing is None else missing)
        contiguous = self.cells.is_c_contiguous() or self.cells.is_f_contiguous()
        if self.cells.dtype != np.float32 or not np.isnan(marker) or not contiguous:
            given, self.cells = self.cells, empty(self.shape, np.float32)
            _convert.over(self.size, given, marker, self.cells)
            cuda.synchronize()  # `given` may be a temporary, whose owner would reuse its memory

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.array, dtype, copy=copy)

    def __getitem__(self, index: Any) -> Any:
        return self.array[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.array,)

    def copy(self, order: str = "K") -> "DeviceMatrix":
        """Return a matrix that later changes to the user's array don't reach."""
        matrix = object.__new__(DeviceMatrix)
        matrix.shape, matrix.size = self.shape, self.size
        matrix.source = matrix.cells = empty(self.shape, np.float32)
        _convert.over(self.size, self.cells, np.float32(np.nan), matrix.cells)
        cuda.synchronize()
        return matrix

    @cached_property
    def array(self) -> Array:  # type: ignore[override]
        return self.cells.copy_to_host()

    @cached_property
    def ranges(self) -> Array:  # type: ignore[override]
        """Each column's least and greatest value, as (2, n_features), or NaN if it has none."""
        n_rows, n_features = self.shape
        lanes = max(1, min(n_rows, _RANGE_THREADS // max(n_features, 1)))
        ends = empty((2, lanes, n_features), np.float32)
        _find_ranges.over(lanes * n_features, self.cells, ends)
        least, greatest = ends.copy_to_host()
        return np.array([np.fmin.reduce(least), np.fmax.reduce(greatest)])

    def take_on_device(self, rows: Array, first_column: int, n_columns: int) -> Array:
        """Gather some columns of some rows, and copy only those to the host."""
        taken = empty((len(rows), n_columns), np.float32)
        _take_rows.over(taken.size, self.cells, upload(rows), first_column, taken)
        return taken.copy_to_host()

    def distinct(self, column: int) -> Array:
        """Return a column's distinct values but NaN, from a sample and the cells that differ."""
        rows = np.arange(0, len(self), max(1, len(self) // _SAMPLE_ROWS))
        seen = self.take_on_device(rows, column, 1)[:, 0]
        known = np.unique(seen[~np.isnan(seen)])
        others, count = empty((len(self),), np.float32), upload(np.zeros(1, np.int64))
        _list_others.over(len(self), self.cells, column, upload(known), others, count)
        n_others = int(count.copy_to_host()[0])
        return np.union1d(known, others[:n_others].copy_to_host()) if n_others else known


@Kernel
def _convert(given: Array, marker: np.float32, out: Array) -> None:
    n_columns = out.shape[1]
    for cell in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        row, column = cell // n_columns, cell % n_columns
        value = np.float32(given[row, column])
        out[row, column] = np.float32(np.nan) if value == marker else value


@Kernel
def _find_ranges(x: Array, ends: Array) -> None:
    lanes, n_columns = ends.shape[1], ends.shape[2]
    for index in range(cuda.grid(1), lanes * n_columns, cuda.gridsize(1)):
        lane, column = index // n_columns, index % n_columns
        least = greatest = np.float32(np.nan)
        for row in range(lane, len(x), lanes):
            value = x[row, column]
            least = value if value < least or least != least else least
            greatest = value if value > greatest or greatest != greatest else greatest
        ends[0, lane, column], ends[1, lane, column] = least, greatest


@Kernel
def _take_rows(x: Array, rows: Array, first_column: int, out: Array) -> None:
    n_columns = out.shape[1]
    for cell in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        index, column = cell // n_columns, cell % n_columns
        out[index, column] = x[rows[index], first_column + column]


@Kernel
def _list_others(x: Array, column: int, known: Array, out: Array, count: Array) -> None:
    for row in range(cuda.grid(1), len(x), cuda.gridsize(1)):
        value = x[row, column]
        at = _last_not_above(known, S(0), len(known), value)
        if value == value and not (len(known) and known[at] == value):
            out[cuda.atomic.add(count, 0, 1)] = value
