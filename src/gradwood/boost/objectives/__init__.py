"""What boosting minimises: each loss's gradients, its starting score and its predictions."""

from gradwood.boost.objectives.base import Objective, Task
from gradwood.boost.objectives.table import OBJECTIVES, get_objective

__all__ = ["OBJECTIVES", "Objective", "Task", "get_objective"]
