"""Compiling and caching kernels, and what they need beyond Numba."""
