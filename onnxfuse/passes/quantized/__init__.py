"""Quantized models: from pairs of QuantizeLinear and DequantizeLinear to our ops on bytes."""
