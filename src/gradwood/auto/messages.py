"""What gradwood tells its user: notes through `logging`, warnings through `warnings`."""

import logging
import warnings
from collections.abc import Iterable, Sequence

LOG = logging.getLogger("gradwood")


class DataWarning(UserWarning):
    """Something about the data that casts doubt on a score or a prediction."""


def note(texts: Iterable[str]) -> None:
    for text in texts:
        LOG.info("%s", text)


def warn(texts: Iterable[str]) -> None:
    for text in texts:
        warnings.warn(text, DataWarning, stacklevel=3)


def listed(items: Sequence[str], most: int = 5) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more
