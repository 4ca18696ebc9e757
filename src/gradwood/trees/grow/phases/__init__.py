"""The compiled loop that grows one tree: its state, its schedule, and the work of each phase."""
