"""Warnings about a finished run: leaks, duplicates and splits that inflate the score."""
