"""Quantizes a float model from samples of its inputs, and chooses the layers for bytes."""
