"""Warnings about a finished run: leaks, duplicates and splits that flatter the score."""
