"""Shapes the fused graph for the kernels: types, padding, blocks and shared buffers."""
