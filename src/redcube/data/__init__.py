"""The on-disk dataset format, and data generation, import and export."""
