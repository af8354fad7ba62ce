"""The layout of the CLEVR release and its descendants."""
