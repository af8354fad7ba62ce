"""Samplers, mixtures, streams, curricula and augmentations."""
