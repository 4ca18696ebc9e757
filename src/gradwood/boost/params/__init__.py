"""The table of parameters, and what a round needs from them."""
