"""Messages to the user: notes through `logging`, warnings through `warnings`. Rank 0 only."""

import logging
import re
import sys
import traceback
import warnings
from collections.abc import Iterable
from itertools import takewhile

from gradwood.runtime import workers
from gradwood.runtime.errors import DataWarning, ReadingWarning

LOG = logging.getLogger("gradwood")
_EXAMPLES = re.compile(r", such as .*, (?=in [\d,]+ of )", re.DOTALL)
_PARTITION = re.compile(r"=[^\s=/\\]+(?=[/\\])")


def note(texts: Iterable[str]) -> None:
    for text in () if workers.current().rank else texts:
        LOG.info("%s", text)


def note_reading(texts: Iterable[str]) -> None:
    """Also warn: Python shows no log by default, and a misread table must not go unnoticed."""
    note(texts := list(texts))
    warn(texts, ReadingWarning)


def warn(texts: Iterable[str], category: type[Warning] = DataWarning) -> None:
    for text in () if workers.current().rank else texts:
        warnings.warn(text, category, stacklevel=_caller_level())


def without_examples(texts: Iterable[str]) -> list[str]:
    """Return messages as they may be stored: without quoted cells, or partition folders' values."""
    return [_PARTITION.sub("=…", _EXAMPLES.sub(" ", text)) for text in texts]


def _caller_level() -> int:
    """Return the stack level of the user's own line, so that each such line warns once."""
    frames = traceback.walk_stack(sys._getframe(1))
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    return 1 + len(list(takewhile(lambda name: name.startswith("gradwood."), modules)))
