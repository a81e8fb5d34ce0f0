"""Read the ops that only move or repeat pixels."""
