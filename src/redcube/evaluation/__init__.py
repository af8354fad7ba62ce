"""Accuracy, its breakdowns, and diagnostics that may read target labels."""
