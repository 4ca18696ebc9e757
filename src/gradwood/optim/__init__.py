"""Stochastic gradient descent."""

from gradwood.optim.options import SGDOptions, SGDParamGroup, SGDParamState
from gradwood.optim.sgd import SGD

__all__ = ["SGD", "SGDOptions", "SGDParamGroup", "SGDParamState"]
