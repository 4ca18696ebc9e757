"""From batches to an optimizer's updates."""
