"""A boosting round, and prediction."""
