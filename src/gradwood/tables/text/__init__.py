"""Free text as numbers: its terms, their weights, and its topics."""
