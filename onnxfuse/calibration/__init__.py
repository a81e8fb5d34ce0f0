"""Quantizes a float model from samples of its inputs."""
