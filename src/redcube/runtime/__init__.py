"""Devices, precision, random state and distributed training."""
