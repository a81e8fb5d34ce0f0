"""Graph rewrites, one folder for each phase. pipeline.py lists them in order."""
