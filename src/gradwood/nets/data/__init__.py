"""Batches: drawing, moving and joining them."""
