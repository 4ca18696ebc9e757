"""Formats that Arrow reads, with the types that they declare."""
