"""The type by which code that can't import CUDA recognises a DeviceMatrix."""

from gradwood.matrix.dense import DenseRows
from gradwood.runtime.arrays import Array


class OnDevice(DenseRows):
    """A dense matrix in a GPU's memory. `array` is a copy on the host, made on first use."""

    ranges: Array
