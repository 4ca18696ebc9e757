"""What the estimators in `xgb.sklearn` share."""
