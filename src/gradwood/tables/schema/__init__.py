"""Inferring what a table's columns hold, and encoding rows accordingly."""
