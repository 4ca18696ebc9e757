"""XGBoost's model file, configuration and dumps."""
