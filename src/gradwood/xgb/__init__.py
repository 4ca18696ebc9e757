"""XGBoost's Python names: `from gradwood import xgb` in place of `import xgboost as xgb`."""

from importlib.util import find_spec

import lazy_loader

#: The XGBoost release whose interface this is, for code that branches on it.
__version__ = "3.4.1"

# The names in __init__.pyi load on first use, since scikit-learn is slow to import and optional.
__getattr__, _, _NAMES = lazy_loader.attach_stub(__name__, __file__)
__all__ = sorted({*_NAMES} - {"config", "core", "plotting", "sklearn", "training"})


def __dir__() -> list[str]:
    """Leave out the estimators without scikit-learn, or `help(xgb)` would fail on them."""
    absent = () if find_spec("sklearn") else ("XGB", "sklearn")
    return [name for name in ("__version__", *_NAMES) if not name.startswith(absent)]
