"""The boosting engine: data, parameters, objectives and the model file."""
