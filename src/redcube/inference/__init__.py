"""Stored runs, and the predictor that applies a model to images and questions."""
