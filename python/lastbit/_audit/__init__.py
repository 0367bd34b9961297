"""`pytest --lastbit-audit`: judges the assertions of a test suite that knows nothing of lastbit."""
