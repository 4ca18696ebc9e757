"""How a run has been doing, and the page that shows it."""
