"""Fuses the transformer layers of a model that also has convolutions."""
