"""What a model format provides."""

from collections.abc import Callable
from typing import NamedTuple

from gradwood.boost.model.model import BoostedModel

#: A file's bytes. A bytearray is the caller's, so keep no view of it.
Content = bytes | bytearray
#: Takes the next piece of a file.
Emit = Callable[[bytes], object]


class ModelFormat(NamedTuple):
    """`read` and `write` raise a GradwoodError for a damaged file, or a model that doesn't fit."""

    suffix: str
    sniff: Callable[[bytes], object]  # true for the first bytes of a file in this format
    read: Callable[[Content], BoostedModel]  # whatever it returns is safe to give to any kernel
    write: Callable[[BoostedModel, Emit], None]
    is_text: bool = False
