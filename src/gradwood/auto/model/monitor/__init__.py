"""How new rows, and the predictions for them, differ from those of training."""
