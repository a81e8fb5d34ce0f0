"""Merges chains of ops into single nodes."""
