"""NS-CL: a detector, concept embeddings and a differentiable executor."""
