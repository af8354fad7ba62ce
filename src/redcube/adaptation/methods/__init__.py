"""One adaptation method in each module."""
