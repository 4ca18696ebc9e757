"""The forms of a feature matrix, behind one protocol."""
