"""Model files. Each format has a folder."""
