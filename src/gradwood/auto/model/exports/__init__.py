"""A model's trees, for other programs."""
