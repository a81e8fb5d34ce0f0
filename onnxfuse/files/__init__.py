"""Model files and ONNX messages: reading, checking and writing them."""
