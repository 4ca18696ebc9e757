"""What `xgb.core` exports."""
