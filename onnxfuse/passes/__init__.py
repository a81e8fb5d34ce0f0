"""Graph rewrites, and the lookup tables they share. pipeline.py lists them in order."""
