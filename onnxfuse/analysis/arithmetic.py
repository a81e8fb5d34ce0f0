"""How much of the arithmetic of a model's convolutions is fused."""

import math
from collections.abc import Sequence

import onnx
import onnx.inliner

from onnxfuse.files.protos import all_graphs, copy_without
from onnxfuse.ops import schema

# The position of each one's weights.
_WEIGHTS = {"Conv": 1, "ConvTranspose": 1, "ConvInteger": 1, "QLinearConv": 3}
# Shares hardly depend on the sizes, so any that strides divide will do for the open ones.
_OPEN_SIZE = 256
_MOST_SIZES_IN_A_CONSTANT = 64


def outline_of(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without the values of its weights."""
    outline = copy_without(model, "graph")
    outline.graph.CopyFrom(copy_without(model.graph, "initializer", "value_info"))
    for tensor in model.graph.initializer:
        is_small = math.prod(tensor.dims) <= _MOST_SIZES_IN_A_CONSTANT
        hollow = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        outline.graph.initializer.append(tensor if is_small else hollow)
    return outline


def fused_share(original: onnx.ModelProto, optimized: onnx.ModelProto) -> float | None:
    """None if the shapes of a convolution stay unknown."""
    before, left = (_multiply_adds(model, optimized) for model in (original, optimized))
    return max(1 - left / before, 0.0) if before and left is not None else None


def _multiply_adds(model: onnx.ModelProto, sizes: onnx.ModelProto) -> int | None:
    """Of the standard convolutions, at the input sizes that `sizes` declares."""
    try:
        graphs = all_graphs(_with_shapes(model, sizes))
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError):
        return None
    shapes = {tensor.name: list(tensor.dims) for graph in graphs for tensor in graph.initializer}
    for value in (v for graph in graphs for v in (*graph.input, *graph.value_info, *graph.output)):
        shapes[value.name] = [dim.dim_value for dim in value.type.tensor_type.shape.dim]

    def shape_at(names: Sequence[str], position: int) -> list[int] | None:
        return shapes.get(names[position]) if position < len(names) else None

    total = 0
    for node in (node for graph in graphs for node in graph.node if node.op_type in _WEIGHTS):
        # Each weight is used once for each pixel of this tensor.
        image = shape_at(node.input if node.op_type == "ConvTranspose" else node.output, 0)
        weights = shape_at(node.input, _WEIGHTS[node.op_type])
        if not image or not weights or min(image[2:] + weights) < 1:
            return None
        total += math.prod(image[2:] + weights) * max(image[0], 1)
    return total


def _with_shapes(model: onnx.ModelProto, sizes: onnx.ModelProto) -> onnx.ModelProto:
    light = outline_of(model)
    graph = light.graph
    del graph.input[:], graph.output[:]
    constants = {tensor.name for tensor in graph.initializer}
    graph.input.extend(value for value in sizes.graph.input if value.name not in constants)
    for value in graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            dim.dim_value = max(dim.dim_value, 0) or (_OPEN_SIZE if axis else 1)
    light.ir_version = max(light.ir_version, 4)  # where a constant need not be an input
    # Our ops stay calls, so the convolutions in their bodies are not counted.
    if light.functions and light.functions[0].domain != schema.DOMAIN:
        light = onnx.inliner.inline_local_functions(light)
    return onnx.shape_inference.infer_shapes(light, data_prop=True)
