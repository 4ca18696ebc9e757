"""Training a model's trees and net on the folds."""
