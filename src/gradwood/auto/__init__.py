"""From a table to a saved model, with good defaults."""

from gradwood.auto.fitting import fit
from gradwood.auto.messages import DataWarning
from gradwood.auto.model import Model, load

__all__ = ["DataWarning", "Model", "fit", "load"]
