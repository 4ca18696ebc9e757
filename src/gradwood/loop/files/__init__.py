"""A run's files: the checkpoint format, and the names that a run may use."""
