"""The batch, the model protocol, shared layers, and one file per model."""
