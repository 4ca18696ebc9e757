"""Training steps: guarding them, saving the one that fails, and running it again."""
