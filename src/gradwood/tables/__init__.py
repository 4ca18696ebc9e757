"""Files and data frames to a typed schema and a matrix.

source (`open_source`) -> table (`read_sharded`) -> `Schema` (`infer_schema`) -> matrix (`encode`)
"""

import lazy_loader

# The names in __init__.pyi load on first use, so predicting does not import inference.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
