"""What gradwood tells its user: notes through `logging`, warnings through `warnings`."""

import logging
import warnings
from collections.abc import Iterable

LOG = logging.getLogger("gradwood")


class DataWarning(UserWarning):
    """Something about the data that casts doubt on a score or a prediction."""


def note(texts: Iterable[str]) -> None:
    for text in texts:
        LOG.info("%s", text)


def warn(texts: Iterable[str]) -> None:
    for text in texts:
        warnings.warn(text, DataWarning, stacklevel=3)
