"""Self-supervised pre-training of a model's image layers."""
