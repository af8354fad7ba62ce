"""Hugging Face Parquet."""
