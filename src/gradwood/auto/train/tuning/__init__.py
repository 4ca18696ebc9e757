"""The search for the trees' settings and derived features."""
