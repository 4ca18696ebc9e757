"""Growing a tree on a binned matrix."""
