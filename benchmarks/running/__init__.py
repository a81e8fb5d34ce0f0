"""Runs the tasks of several benchmarks side by side, on one GPU."""
