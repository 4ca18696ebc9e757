"""The guard as a callback of other trainers."""
