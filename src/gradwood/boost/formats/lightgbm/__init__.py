"""LightGBM's text model, which is read but never written."""
