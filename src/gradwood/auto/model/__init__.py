"""A trained model: predicting, explaining, saving and exporting. It imports no training code."""
