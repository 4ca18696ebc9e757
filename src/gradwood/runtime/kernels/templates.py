"""One loop, written once and compiled for each formula that it applies."""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

from gradwood.runtime.kernels.jit import kernel


def formula(*arguments: Any) -> Any:
    """A template's placeholder for the `inline` function that `specialise` substitutes."""
    raise TypeError("A template runs only through specialise().")


@cache
def specialise(
    template: Callable[..., Any], implementation: Callable[..., Any]
) -> Callable[..., Any]:
    """Return `template` as a kernel whose calls to `formula` go to `implementation`.

    A closure would do the same, but a kernel's fingerprint follows only global names.
    """
    function = FunctionType(template.__code__, {**template.__globals__, "formula": implementation})
    # The qualified name tells specialisations apart, in the cache and in the registry.
    function.__qualname__ = f"{template.__name__}.{implementation.__name__}"
    return kernel(function)
