"""NumPy's .npy files."""

import numpy as np

from gradwood.runtime.errors import GradwoodError
from gradwood.tables.files.input_file import InputFile
from gradwood.tables.readers.base import PartReader
from gradwood.tables.readers.frames import frame_reader
from gradwood.tables.values.options import ReadOptions


def open_npy(file: InputFile, options: ReadOptions, threads: int) -> PartReader:
    plain = file.materialized()
    try:
        with plain.path() as path:
            array = np.load(path, allow_pickle=False)
    except (EOFError, MemoryError, ValueError) as error:
        raise GradwoodError(
            f"{file.name} is a NumPy file that is cut off, too large or holds pickled objects. "
            "Save the table as Parquet or CSV."
        ) from error
    if array.ndim != (1 if array.dtype.names else 2):
        raise GradwoodError(
            f"{file.name} holds a NumPy array of shape {array.shape}, not rows and columns."
        )
    part = frame_reader({name: array[name] for name in array.dtype.names or ()} or array)
    part.name = file.name
    return part
