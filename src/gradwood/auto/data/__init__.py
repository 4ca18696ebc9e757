"""Encoded, labelled rows, which training and evaluation share."""
