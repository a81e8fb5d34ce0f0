"""Turns standard ops and spelled-out formulas into the forms that fuse."""
