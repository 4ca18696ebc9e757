"""From the training table to folds: the columns' roles, the target and the validation split."""
