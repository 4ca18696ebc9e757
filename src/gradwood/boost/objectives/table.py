"""Every objective, one entry each."""

from collections.abc import Callable

import numpy as np

from gradwood.boost.objectives import formulas
from gradwood.boost.objectives.base import Objective
from gradwood.boost.objectives.links import IDENTITY, LOG, LOGIT, STEP
from gradwood.boost.objectives.pointwise import POSITIVE_WEIGHT, Domain, Loss, Setting
from gradwood.boost.objectives.quantiles import AbsoluteError, ExpectileError, QuantileError
from gradwood.boost.objectives.ranking import LambdaRank
from gradwood.boost.objectives.softmax import Softmax, Softprob
from gradwood.boost.objectives.survival import AcceleratedFailure, Cox
from gradwood.metrics.settings import Parameters
from gradwood.runtime.errors import GradwoodError, suggest

_UNIT = Domain("from 0 to 1", lambda y: (y >= 0) & (y <= 1))
_COUNT = Domain("0 or more", lambda y: (y >= 0) & (y < np.inf))
_POSITIVE = Domain("above 0", lambda y: (y > 0) & (y < np.inf))
_ABOVE_MINUS_ONE = Domain("above -1", lambda y: (y > -1) & (y < np.inf))

_SLOPE = Setting("pseudo_huber_param", "huber_slope", 1, "above 0", lambda x: x > 0)
_STEP = Setting("poisson_regression_param", "max_delta_step", 0.7, "0 or more", lambda x: x >= 0)
_POWER = Setting(
    "tweedie_regression_param",
    "tweedie_variance_power",
    1.5,
    "from 1 to below 2",
    lambda x: 1 <= x < 2,
)

OBJECTIVES: dict[str, Callable[[str, Parameters], Objective]] = {
    "reg:squarederror": Loss(formulas.squared_error, "rmse", setting=POSITIVE_WEIGHT),
    "reg:squaredlogerror": Loss(
        formulas.squared_log_error, "rmsle", domain=_ABOVE_MINUS_ONE, starts_at_mean=False
    ),
    "reg:pseudohubererror": Loss(
        formulas.pseudo_huber, "mphe", setting=_SLOPE, starts_at_mean=False
    ),
    "reg:logistic": Loss(formulas.logistic, "rmse", LOGIT, _UNIT, POSITIVE_WEIGHT),
    "reg:gamma": Loss(formulas.gamma, "gamma-deviance", LOG, _POSITIVE, POSITIVE_WEIGHT),
    "reg:tweedie": Loss(formulas.tweedie, "tweedie-nloglik@{}", LOG, _COUNT, _POWER),
    "count:poisson": Loss(formulas.poisson, "poisson-nloglik", LOG, _COUNT, _STEP),
    "binary:logistic": Loss(formulas.logistic, "logloss", LOGIT, _UNIT, POSITIVE_WEIGHT, "binary"),
    "binary:logitraw": Loss(
        formulas.logistic, "logloss", IDENTITY, _UNIT, POSITIVE_WEIGHT, "binary"
    ),
    "binary:hinge": Loss(formulas.hinge, "error", STEP, _UNIT, task="binary", starts_at_mean=False),
    "multi:softprob": Softprob,
    "multi:softmax": Softmax,
    "reg:absoluteerror": AbsoluteError,
    "reg:quantileerror": QuantileError,
    "reg:expectileerror": ExpectileError,
    "survival:cox": Cox,
    "survival:aft": AcceleratedFailure,
    "rank:ndcg": LambdaRank,
    "rank:map": LambdaRank,
    "rank:pairwise": LambdaRank,
}

_ALIASES = {"reg:linear": "reg:squarederror"}
#: Other libraries' names, whose nearest spellings here mean something else.
_MEANT = {
    "binary": "binary:logistic",
    "multiclass": "multi:softprob",
    "regression": "reg:squarederror",
}


def get_objective(name: str, parameters: Parameters | None = None) -> Objective:
    """Return the objective of this name. It reads its own parameters, as values or as text."""
    name = _ALIASES.get(name, name)
    if name not in OBJECTIVES:
        raise GradwoodError(
            f"Unknown objective {name!r}.{suggest(_MEANT.get(name, name), OBJECTIVES)} "
            f"The objectives are: {', '.join(OBJECTIVES)}."
        )
    return OBJECTIVES[name](name, parameters or {})
