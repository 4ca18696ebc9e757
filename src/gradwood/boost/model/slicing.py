"""Models made of some of another's rounds."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from gradwood.boost.model.model import ModelData
from gradwood.runtime.errors import GradwoodError, Option


class LayerRangeError(GradwoodError, IndexError):
    """Rounds were asked for that the model doesn't have."""

    def __init__(self, begin: int, end: int, rounds: int) -> None:
        super().__init__(begin, end, rounds)

    def spelled(self, spell: Callable[[Option], str]) -> str:
        return (
            "Layer index out of range: asked for rounds {} up to {}, and the model has {}. "
            "An end of 0 means all."
        ).format(*self.args)


def slice_model(model: ModelData, begin: int, end: int, step: int) -> ModelData:
    """Return rounds range(begin, end, step), where an end of 0 means all. Trees are shared."""
    if model.linear_weights is not None:
        raise GradwoodError("Slice is not supported by gblinear, which keeps no rounds apart.")
    if step < 1:
        raise GradwoodError(f"A slice's step must be 1 or more, not {step}.")
    if not 0 <= begin < (end or model.n_rounds) <= model.n_rounds:
        raise LayerRangeError(begin, end, model.n_rounds)
    bounds = model.round_bounds
    rounds = [range(bounds[r], bounds[r + 1]) for r in range(begin, end or model.n_rounds, step)]
    kept = [index for trees in rounds for index in trees]
    scales = model.tree_scales
    return replace(
        model,
        trees=[model.trees[index] for index in kept],
        tree_outputs=[model.tree_outputs[index] for index in kept],
        round_bounds=list(accumulate(map(len, rounds), initial=0)),
        tree_scales=None if scales is None else [scales[index] for index in kept],
        attributes={
            name: value
            for name, value in model.attributes.items()
            if name not in ("best_iteration", "best_score")  # they count the old rounds
        },
    )


def copy_model(model: ModelData) -> ModelData:
    """Return a model that can change apart from this one. Arrays never change, and are shared."""
    changeable = {name: value for name, value in vars(model).items() if type(value) in (list, dict)}
    return replace(model, **{name: value.copy() for name, value in changeable.items()})
