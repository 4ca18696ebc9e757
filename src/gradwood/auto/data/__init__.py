"""From the user's table to labelled rows and folds."""
