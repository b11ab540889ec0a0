"""Makes a model's placements ready to run, and chooses one of them for each request."""
