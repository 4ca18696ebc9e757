"""From feature values to bin numbers."""
