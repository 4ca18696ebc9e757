"""A net for tables, after TabM and RealMLP. It works on the float32 matrix that trees take."""
