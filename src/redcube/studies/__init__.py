"""Pipelines built from the commands: the demo, the studies and the benchmark."""
