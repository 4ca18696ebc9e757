"""One loop, written once and compiled for each formula that it applies."""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

from gradwood.runtime.kernels.jit import kernel


def formula(*arguments: Any) -> Any:
    """Stands, in a template, for the `inline` function that `specialise` puts in its place."""
    raise TypeError("A template runs only through specialise().")


@cache
def specialise(template: Callable[..., Any], chosen: Callable[..., Any]) -> Callable[..., Any]:
    """Return `template` as a kernel whose calls to `formula` go to `chosen`.

    A closure would do the same, but Numba cannot find a closure in its disk cache again.
    """
    function = FunctionType(template.__code__, {**template.__globals__, "formula": chosen})
    function.__qualname__ = f"{template.__name__}.{chosen.__name__}"  # names the cache's files
    return kernel(function)
