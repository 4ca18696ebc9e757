"""Settings that apply to every Booster and DMatrix made on this thread."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from types import MappingProxyType
from typing import Any

from gradwood.runtime.errors import GradwoodError, suggest

_DEFAULTS: Mapping[str, Any] = MappingProxyType(
    {"nthread": 0, "use_cuda_async_pool": False, "use_rmm": False, "verbosity": 1}
)
_settings: ContextVar[Mapping[str, Any]] = ContextVar("gradwood.xgb.config", default=_DEFAULTS)


def get_config() -> dict[str, Any]:
    """Return the current settings."""
    return dict(_settings.get())


def set_config(**new_config: Any) -> None:
    """Change settings. `verbosity=0` silences warnings, and `nthread` is the default thread count.

    A value of None leaves a setting as it is.
    """
    given = {name: _parse(name, value) for name, value in new_config.items() if value is not None}
    _settings.set({**_settings.get(), **given})


@contextmanager
def config_context(**new_config: Any) -> Iterator[None]:
    """Change settings for the length of a `with` block."""
    before = _settings.get()
    set_config(**new_config)
    try:
        yield
    finally:
        _settings.set(before)


def _parse(name: str, value: Any) -> int | bool:
    if name not in _DEFAULTS:
        raise GradwoodError(f"Unknown global parameter {name!r}.{suggest(name, _DEFAULTS)}")
    if isinstance(_DEFAULTS[name], bool):
        if value not in (False, True):
            raise GradwoodError(f"{name} must be True or False, not {value!r}.")
        return bool(value)
    if not isinstance(value, Integral) or (name == "verbosity" and value not in range(4)):
        expected = "0, 1, 2 or 3" if name == "verbosity" else "a whole number"
        raise GradwoodError(f"{name} must be {expected}, not {value!r}.")
    return int(value)
