"""Keyword-only arguments that older XGBoost code still passes by position."""

import inspect
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def tolerate_positional(function: F) -> F:
    """Take keyword-only arguments by position too, with the FutureWarning that XGBoost gives."""
    parameters = inspect.signature(function).parameters.values()
    keywords = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    allowed = sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not allowed < len(args) <= allowed + len(keywords):
            return function(*args, **kwargs)
        named = dict(zip(keywords, args[allowed:], strict=False))
        warnings.warn(f"Pass `{', '.join(named)}` as keyword args.", FutureWarning, stacklevel=2)
        return function(*args[:allowed], **named, **kwargs)

    return cast(F, call)
