"""Deciding whether an optimized model still computes what the original does."""
