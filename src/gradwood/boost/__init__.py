"""The boosting engine: data, parameters, objectives and model files."""
