"""What gradwood tells its user: notes through `logging`, warnings through `warnings`.

Of several workers, only rank 0 speaks.
"""

import logging
import warnings
from collections.abc import Iterable

from gradwood.runtime import workers

LOG = logging.getLogger("gradwood")


class DataWarning(UserWarning):
    """Something about the data that casts doubt on a score or a prediction."""


def note(texts: Iterable[str]) -> None:
    for text in () if workers.current().rank else texts:
        LOG.info("%s", text)


def warn(texts: Iterable[str]) -> None:
    for text in () if workers.current().rank else texts:
        warnings.warn(text, DataWarning, stacklevel=3)
