"""Epochs, steps and callbacks, for trees and nets alike."""
