"""Parsing questions into programs, and executing programs in batches."""
