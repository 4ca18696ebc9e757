"""Trees on an NVIDIA GPU. This file needs no CUDA; the others need `require_gpu` to have passed."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from gradwood.runtime import workers
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, MissingExtraError, import_extra
from gradwood.trees.cuda.on_device import OnDevice as OnDevice

_OR_CPU = "or set device='cpu'."


@cache
def require_gpu() -> None:
    """Raise an error that says what is missing, unless kernels can be compiled and run."""
    try:
        import_extra("numba_cuda", "cuda", "device='cuda'")
    except MissingExtraError as error:
        raise MissingExtraError(f"{error} With no NVIDIA GPU, set device='cpu'.") from error
    from numba import cuda

    if cuda.config.ENABLE_CUDASIM:
        return
    from gradwood.trees.cuda.internals import driver, lowest_capability, nvvm

    with _starting():
        offered = driver.driver.get_version()[0]
    if not nvvm.is_available():
        raise GradwoodError(
            "device='cuda' needs NVIDIA's compiler library, NVVM, which is not installed. "
            f"Install gradwood with its 'cuda' extra, {_OR_CPU}"
        )
    with _starting():
        needed = cuda.runtime.get_version()[0]
    if offered < needed:
        raise GradwoodError(
            f"NVIDIA's driver is for CUDA {offered}, and the installed compiler is for CUDA "
            f"{needed}. Update the driver, install numba-cuda[cu{offered}] instead, {_OR_CPU}"
        )
    with _starting():
        device = cuda.current_context().device
        capability, lowest = device.compute_capability, lowest_capability()
    if capability < lowest:
        raise GradwoodError(
            f"This GPU, {device.name}, has compute capability {capability[0]}.{capability[1]}, and "
            f"CUDA {needed} needs {lowest[0]}.{lowest[1]}. Use an older CUDA, {_OR_CPU}"
        )


def require_one_worker() -> None:
    """Raise if this process is one of several that train a model together."""
    if (size := workers.current().size) > 1:
        raise GradwoodError(
            f"device='cuda' does not run with several workers, and this job has {size}. "
            f"Run one process, {_OR_CPU}"
        )


@contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except Exception as cause:  # Numba, cuda.core and the library loader each have their own types
        raise GradwoodError(_why_no_context(cause)) from cause


def _why_no_context(cause: Exception) -> str:
    message = " ".join(str(cause).split())
    if "cannot be found" in message:
        return f"device='cuda' needs NVIDIA's driver, which is not installed. Install it, {_OR_CPU}"
    if "NO_DEVICE" in message or isinstance(cause, IndexError):
        return (
            "device='cuda' found NVIDIA's driver, but no GPU. Check nvidia-smi and "
            f"CUDA_VISIBLE_DEVICES, {_OR_CPU}"
        )
    if "OUT_OF_MEMORY" in message:
        return f"The GPU has no memory free. Stop what else is using it, {_OR_CPU}"
    return f"device='cuda' could not start the GPU ({message}). Check nvidia-smi, {_OR_CPU}"


def is_device_array(data: Any) -> bool:
    """Return whether this is a CuPy array, a CUDA tensor or the like."""
    # A tensor that wants gradients raises when asked for the interface.
    return getattr(data, "is_cuda", None) is True or hasattr(data, "__cuda_array_interface__")


def host_array(data: Any) -> Any:
    """Return a NumPy copy of an array on a GPU, and anything else as it is."""
    if not is_device_array(data):
        return data
    require_gpu()
    from gradwood.trees.cuda.matrix import download

    return download(data)


def to_device_of(values: Array, like: Any) -> Any:
    """Return numbers on the GPU if `like` is there, as its sort of array. Text stays here."""
    if not is_device_array(like) or values.dtype.kind not in "biuf":
        return values
    from gradwood.trees.cuda.matrix import as_type_of
    from gradwood.trees.cuda.memory import upload

    return as_type_of(upload(values), like)


def device_matrix(data: Any, missing: float | None) -> Any:
    """Return an array on a GPU as a matrix of features."""
    require_gpu()
    from gradwood.trees.cuda.matrix import DeviceMatrix

    return DeviceMatrix(data, missing)
