"""The state of a model: parameters, buffers, modes and random streams."""
