"""What an estimator says of itself in a model file, as JSON in the attribute `scikit_learn`."""

import json
from collections.abc import Mapping
from typing import Any

from gradwood.boost.params.table import Arguments
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath
from gradwood.xgb._core.booster import Booster, ModelIn


def save_described(booster: Booster, description: Mapping[str, Any], path: StrPath) -> None:
    """Save a model with a description, which does not stay in `booster`."""
    booster.set_attr(scikit_learn=json.dumps(description))
    try:
        booster.save_model(path)
    finally:
        booster.set_attr(scikit_learn=None)


def load_described(
    source: ModelIn, params: Arguments | None = None
) -> tuple[Booster, dict[str, Any]]:
    """Return a model, and apart from it the description, which is empty if a Booster saved it."""
    booster = Booster(params, model_file=source)
    try:
        description = dict(json.loads(booster.attr("scikit_learn") or "{}"))
    except (TypeError, ValueError, RecursionError) as error:
        raise GradwoodError(f"The model's 'scikit_learn' attribute is damaged: {error}.") from None
    booster.set_attr(scikit_learn=None)
    return booster, description
