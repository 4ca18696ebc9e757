"""Fast boosted trees and neural nets for tables, under one training loop."""

from importlib.util import find_spec

import lazy_loader

from gradwood import _pickled_names

__version__ = "0.3.0"

# The names in __init__.pyi load on first use, so `import gradwood` is quick and needs no extra.
__getattr__, _, _NAMES = lazy_loader.attach_stub(__name__, __file__)
_EXTRAS = {
    "sklearn": ("GradwoodClassifier", "GradwoodRegressor"),
    "torch": ("Batch", "TrainConfig", "Trainer"),
}

_pickled_names.install()


def __dir__() -> list[str]:
    """Leave out what needs an absent extra, or `help(gradwood)` would fail on it."""
    absent = [name for extra, names in _EXTRAS.items() if not find_spec(extra) for name in names]
    return sorted({*_NAMES, "__version__"}.difference(absent))
