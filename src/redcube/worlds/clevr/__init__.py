"""The CLEVR world: scenes of 3D objects on a ground plane, and questions about them."""
