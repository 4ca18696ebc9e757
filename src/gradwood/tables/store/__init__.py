"""Rows that have been read, in memory or on disk, and questions about a whole column."""
