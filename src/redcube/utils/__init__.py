"""Errors, logging, registries and worker pools."""
