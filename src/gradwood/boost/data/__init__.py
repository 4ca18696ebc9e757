"""DMatrix: users' arrays and frames, with their labels and bins."""
