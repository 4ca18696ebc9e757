"""What boosting minimises: each loss's gradients, its starting score and its predictions."""
