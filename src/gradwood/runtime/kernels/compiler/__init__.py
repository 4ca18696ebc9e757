"""All that imports Numba. A process whose kernels are already compiled never loads it."""
