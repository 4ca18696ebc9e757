"""Margins, leaves and SHAP values from a forest."""
