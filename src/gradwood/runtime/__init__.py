"""Threads, compiled kernels, keyed random numbers, files and errors."""
