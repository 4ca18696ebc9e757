"""Find the operation where a NaN was born."""
