"""Scores of predictions, for trees and nets alike."""
