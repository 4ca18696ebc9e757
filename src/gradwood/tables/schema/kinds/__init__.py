"""The kinds of column: a file for each, listed in `registry.py`."""
