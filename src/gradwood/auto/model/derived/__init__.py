"""Features computed from the schema's. docs/reference/formats.md gives their formulas."""
