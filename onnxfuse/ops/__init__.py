"""Our ops: their names, inputs and attributes, and their meaning in standard ONNX."""
