"""The gradwood command."""
