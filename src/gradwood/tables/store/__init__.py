"""Rows that have been read, in memory or on disk, and reductions over a column."""
