"""A trained model as plain data."""
