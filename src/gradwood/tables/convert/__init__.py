"""A whole column's cells to numbers, timestamps or category codes."""
