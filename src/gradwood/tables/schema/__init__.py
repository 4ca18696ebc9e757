"""What a table's columns mean: inferred once, saved with the model, and applied to new rows."""
