"""gradwood under the name `xgboost`, for code and tools that can't be changed."""
