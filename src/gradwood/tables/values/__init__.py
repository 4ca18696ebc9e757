"""Single values: numbers, dates and names as people write them, over Arrow arrays."""
