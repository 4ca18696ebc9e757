"""Following NaN and Inf through PyTorch's operations."""
