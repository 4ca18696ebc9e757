"""The predictors that a model blends: trees and a net."""
