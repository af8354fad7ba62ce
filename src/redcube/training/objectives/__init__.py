"""The losses that the trainer minimizes."""
