"""Stored directories: manifests, their schema and migrations, locks and atomic writes."""
