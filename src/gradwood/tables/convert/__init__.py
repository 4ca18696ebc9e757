"""Converting a column's cells to numbers, timestamps or category codes."""
