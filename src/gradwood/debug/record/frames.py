"""Tell the user's code from libraries' on the call stack."""

import os
import sys
import sysconfig
from functools import lru_cache
from pathlib import Path
from types import FrameType

_GRADWOOD = str(Path(__file__).parents[2]) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep

USER, INSTALLED, FRAMEWORK = range(3)


@lru_cache(maxsize=4096)
def owner_of(filename: str) -> int:
    """USER, INSTALLED for a third party's package, or FRAMEWORK for Python, PyTorch and us."""
    folders = Path(filename).parts
    for packages in ("site-packages", "dist-packages"):
        if packages in folders[:-1]:
            package = folders[folders.index(packages) + 1]
            return FRAMEWORK if package in ("torch", "gradwood", "numpy") else INSTALLED
    ours = filename.startswith((_GRADWOOD, _STANDARD_LIBRARY, "<frozen ", "<eval_with_key>"))
    return FRAMEWORK if ours else USER


def user_frame() -> FrameType | None:
    """The innermost frame of the user's code, or failing that of an installed package."""
    frame: FrameType | None = sys._getframe(1)
    installed = None
    while frame is not None:
        owner = owner_of(frame.f_code.co_filename)
        if owner == USER:
            return frame
        if owner == INSTALLED and installed is None:
            installed = frame
        frame = frame.f_back
    return installed


def user_line() -> tuple[str | None, int | None]:
    frame = user_frame()
    return (None, None) if frame is None else (frame.f_code.co_filename, frame.f_lineno)
