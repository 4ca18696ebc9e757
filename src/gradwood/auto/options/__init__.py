"""What the user asked for, checked before any data is read."""
