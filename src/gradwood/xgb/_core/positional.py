"""Arguments as older XGBoost code passes them: by position, or under names that are gone."""

import inspect
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

#: By function and keyword, what XGBoost has put in its place.
_REMOVED = {
    ("cv", "feval"): "use `custom_metric`",
    ("train", "feval"): "use `custom_metric`",
    ("fit", "callbacks"): "give it to the constructor or `set_params`",
    ("fit", "early_stopping_rounds"): "give it to the constructor or `set_params`",
    ("fit", "eval_metric"): "give it to the constructor or `set_params`",
    ("predict", "ntree_limit"): "use `iteration_range=(0, rounds)`",
}


def arguments_of(variables: dict[str, Any], *left_out: str) -> dict[str, Any]:
    """Return a call's arguments from its `locals()`, so that XGBoost's long lists stand once."""
    skipped = {"self", "__class__", *left_out}
    return {name: value for name, value in variables.items() if name not in skipped}


def tolerate_positional(function: F) -> F:
    """Take keyword-only arguments by position too, with the FutureWarning that XGBoost gives."""
    parameters = inspect.signature(function).parameters.values()
    keywords = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    allowed = sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)
    removed = [(name, advice) for (of, name), advice in _REMOVED.items() if of == function.__name__]

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for name, advice in removed:
            if name in kwargs:
                raise TypeError(
                    f"{function.__name__}() no longer takes `{name}` in XGBoost: {advice}."
                )
        if not allowed < len(args) <= allowed + len(keywords):
            return function(*args, **kwargs)
        named = dict(zip(keywords, args[allowed:], strict=False))
        warnings.warn(f"Pass `{', '.join(named)}` as keyword args.", FutureWarning, stacklevel=2)
        return function(*args[:allowed], **named, **kwargs)

    return cast(F, call)
