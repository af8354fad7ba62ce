"""Batches of labeled data, the one training loop, and run folders."""
