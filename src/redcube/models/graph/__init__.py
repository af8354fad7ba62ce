"""A graph network over the single-color regions of an image."""
