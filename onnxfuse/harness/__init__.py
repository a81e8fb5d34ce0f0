"""Runs a model on generated or supplied inputs."""
