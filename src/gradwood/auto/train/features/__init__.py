"""The features that are learnt from the labels, and so must be computed fold by fold."""
