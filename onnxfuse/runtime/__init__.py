"""Everything that touches ONNX Runtime, CUDA or the native library."""
