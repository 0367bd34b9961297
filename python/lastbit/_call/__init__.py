"""A call as its user makes it: its arguments and their roles, and how a function is run on them."""
