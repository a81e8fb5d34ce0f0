"""The graph that the passes edit, and its translation to and from ONNX messages."""
