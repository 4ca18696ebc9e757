"""Training for PyTorch models."""
