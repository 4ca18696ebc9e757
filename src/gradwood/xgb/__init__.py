"""XGBoost's Python names."""
