"""Every objective, one entry each."""

import numpy as np

from gradwood.boost.objectives import formulas
from gradwood.boost.objectives.base import Objective, in_block
from gradwood.boost.objectives.links import IDENTITY, LOG, LOGIT, STEP
from gradwood.boost.objectives.pointwise import LabelDomain, Pointwise
from gradwood.boost.objectives.quantiles import AbsoluteError, ExpectileError, QuantileError
from gradwood.boost.objectives.ranking import LambdaRank
from gradwood.boost.objectives.softmax import Softmax, Softprob
from gradwood.boost.objectives.survival import AcceleratedFailure, Cox
from gradwood.boost.param_types import (
    NON_NEGATIVE,
    POSITIVE,
    PROBABILITY,
    Parameter,
    number,
    numbers,
)
from gradwood.metrics.settings import Parameters
from gradwood.runtime.errors import GradwoodError, suggest

_UNIT = LabelDomain("from 0 to 1", lambda y: (y >= 0) & (y <= 1))
_COUNT = LabelDomain("0 or more", lambda y: (y >= 0) & (y < np.inf))
_POSITIVE = LabelDomain("above 0", lambda y: (y > 0) & (y < np.inf))
_ABOVE_MINUS_ONE = LabelDomain("above -1", lambda y: (y > -1) & (y < np.inf))

# fmt: off
_POSITIVE_WEIGHT = in_block("reg_loss_param", Parameter(
    "scale_pos_weight", 1.0, NON_NEGATIVE, "Multiplies the weight of rows labelled 1."))
_SLOPE = in_block("pseudo_huber_param", Parameter(
    "huber_slope", 1.0, POSITIVE, "Where the pseudo-Huber loss turns linear."))
_POWER = in_block("tweedie_regression_param", Parameter(
    "tweedie_variance_power", 1.5, number(1, 2, below=True),
    "Near 1 is Poisson, near 2 is gamma."))
_MAX_STEP = in_block("poisson_regression_param", Parameter(
    "max_delta_step", 0.7, NON_NEGATIVE, "The largest leaf weight."))
_QUANTILES = in_block("quantile_loss_param", Parameter(
    "quantile_alpha", None, numbers(PROBABILITY), "The quantiles to predict."))

OBJECTIVES: dict[str, Objective] = {
    "reg:squarederror": Pointwise(formulas.squared_error, "rmse", parameters=_POSITIVE_WEIGHT),
    "reg:squaredlogerror": Pointwise(
        formulas.squared_log_error, "rmsle", domain=_ABOVE_MINUS_ONE, starts_at_mean=False),
    "reg:pseudohubererror": Pointwise(
        formulas.pseudo_huber, "mphe", parameters=_SLOPE, starts_at_mean=False),
    "reg:logistic": Pointwise(formulas.logistic, "rmse", LOGIT, _UNIT, _POSITIVE_WEIGHT),
    "reg:gamma": Pointwise(formulas.gamma, "gamma-deviance", LOG, _POSITIVE, _POSITIVE_WEIGHT),
    "reg:tweedie": Pointwise(formulas.tweedie, "tweedie-nloglik@{}", LOG, _COUNT, _POWER),
    "count:poisson": Pointwise(formulas.poisson, "poisson-nloglik", LOG, _COUNT, _MAX_STEP),
    "binary:logistic": Pointwise(
        formulas.logistic, "logloss", LOGIT, _UNIT, _POSITIVE_WEIGHT, "binary"),
    "binary:logitraw": Pointwise(
        formulas.logistic, "logloss", IDENTITY, _UNIT, _POSITIVE_WEIGHT, "binary"),
    "binary:hinge": Pointwise(
        formulas.hinge, "error", STEP, _UNIT, task="binary", starts_at_mean=False),
    "multi:softprob": Softprob(),
    "multi:softmax": Softmax(),
    "reg:absoluteerror": AbsoluteError(formulas.absolute_error, "mae"),
    "reg:quantileerror": QuantileError(formulas.quantile_error, "quantile", parameters=_QUANTILES),
    "reg:expectileerror": ExpectileError(),
    "survival:cox": Cox(),
    "survival:aft": AcceleratedFailure(),
    "rank:ndcg": LambdaRank(),
    "rank:map": LambdaRank(),
    "rank:pairwise": LambdaRank(),
}
# fmt: on

_ALIASES = {"reg:linear": "reg:squarederror"}
#: Other libraries' names, whose nearest spellings here mean something else.
_OTHER_NAMES = {
    "binary": "binary:logistic",
    "multiclass": "multi:softprob",
    "regression": "reg:squarederror",
}


def get_objective(name: str, parameters: Parameters | None = None) -> Objective:
    """Return the objective of this name. It reads its parameters, as values or as text."""
    name = _ALIASES.get(name, name)
    if name not in OBJECTIVES:
        raise GradwoodError(
            f"Unknown objective {name!r}.{suggest(_OTHER_NAMES.get(name, name), OBJECTIVES)} "
            f"The objectives are: {', '.join(OBJECTIVES)}."
        )
    return OBJECTIVES[name].configured(name, parameters or {})
