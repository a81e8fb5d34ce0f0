"""Timing: `bench` and `tune`."""
