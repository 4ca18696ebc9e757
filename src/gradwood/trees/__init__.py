"""Bins, histograms, splits, growth, prediction and SHAP, on plain arrays."""
