"""Ways in for a program that has only the original model."""
