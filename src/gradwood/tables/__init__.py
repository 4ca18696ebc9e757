"""Files and frames to a typed schema and a matrix."""
