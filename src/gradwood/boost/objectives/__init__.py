"""What boosting minimises: each loss's gradients, its starting score and its predictions."""

from gradwood.boost.objectives.autograd import autograd_objective
from gradwood.boost.objectives.base import Objective, Task
from gradwood.boost.objectives.table import OBJECTIVES, get_objective

__all__ = ["OBJECTIVES", "Objective", "Task", "autograd_objective", "get_objective"]
