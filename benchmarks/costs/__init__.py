"""Measures the convolution kernels and fits their cost models. See docs/cost-models.md."""
