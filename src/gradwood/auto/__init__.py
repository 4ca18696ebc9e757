"""From a table to a saved model, with good defaults."""
