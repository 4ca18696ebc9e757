"""Find the operation where a NaN was born."""

import lazy_loader

# The names in __init__.pyi load on first use: some need PyTorch, Lightning or Transformers.
__getattr__, _, _NAMES = lazy_loader.attach_stub(__name__, __file__)
_NEED_EXTRAS = {"Guard", "Health", "HuggingFaceGuard", "LightningGuard", "guard", "replay"}
__all__ = [name for name in _NAMES if name not in _NEED_EXTRAS]


def __dir__() -> list[str]:
    """Leave out what needs an extra, or `help(gradwood.debug)` would fail without it."""
    return __all__
