"""The files that the ShapeWorld generator writes."""
