"""How good a model is, and what is derived from its held-out errors."""
