"""Cross-check: pseudo-labels from scenes that are inferred from reliable answers."""
