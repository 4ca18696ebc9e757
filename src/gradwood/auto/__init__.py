"""From a table to a saved model, with good defaults."""

from gradwood.auto.fitting import fit
from gradwood.auto.model import Model, load
from gradwood.runtime.errors import DataWarning

__all__ = ["DataWarning", "Model", "fit", "load"]
