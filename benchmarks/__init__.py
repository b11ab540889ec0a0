"""Paired speed comparisons. Run them with `make bench`."""
