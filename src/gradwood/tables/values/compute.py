"""pyarrow.compute, imported on first use: it is slow to load, and one raw row needs none of it."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("__"):  # the import system asks for __path__
        raise AttributeError(name)
    return getattr(import_module("pyarrow.compute"), name)
