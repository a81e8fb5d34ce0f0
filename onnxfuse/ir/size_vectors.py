"""Follow the short integer vectors that a model computes from shapes."""

import math

import onnx

from onnxfuse.ir.graph import INT64, Constant, Context, Node, Shape, Tensor

# Inputs that decide a shape (axes, pads, sizes) have a few elements for each axis.
_MAX_SHAPE_ELEMENTS = 64
_INDEX_TYPES = (INT64, onnx.TensorProto.INT32)
# Marks a value that was not read from a shape. As a Reshape's target it could be 0 or -1.
UNTRACED = "?"


def is_short(constant: Constant) -> bool:
    return math.prod(constant.shape) <= _MAX_SHAPE_ELEMENTS


def sizes_of(tensor: Tensor | None) -> Shape | None:
    """The elements of a short integer vector or scalar, as far as they are known."""
    if not isinstance(tensor, Constant):
        return None if tensor is None else tensor.sizes
    if tensor.dtype in _INDEX_TYPES and len(tensor.shape) <= 1 and is_short(tensor):
        return tuple(tensor.array.ravel().tolist())
    return None


def computed_sizes(context: Context, node: Node) -> Shape | None:
    """Follow sizes through the ops that exporters use to build a shape from another."""
    output = node.outputs[0]
    if output.dtype not in _INDEX_TYPES or output.shape is None or len(output.shape) > 1:
        return None
    if node.op == "Shape":
        shape = node.inputs[0].shape
        return None if shape is None else shape[node.attrs.get("start", 0) : node.attrs.get("end")]
    if node.op == "Concat":
        parts = [_sizes_or_unknowns(context, tensor) for tensor in node.inputs]
        return None if None in parts else tuple(dim for part in parts for dim in part or ())
    sizes = sizes_of(node.input(0))
    if sizes is None:
        return None
    if node.op == "Cast" and output.dtype != INT64:
        return sizes if all(isinstance(s, str) or -(2**31) <= s < 2**31 for s in sizes) else None
    if node.op in ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
        return sizes
    if node.op == "Gather" and (indices := node.constant(1)) is not None:
        inside = all(-len(sizes) <= index < len(sizes) for index in indices.ravel())
        return tuple(sizes[index] for index in indices.ravel()) if inside else None
    if node.op == "Slice":
        starts, ends = node.ints("starts", 1), node.ints("ends", 2)
        if starts and ends and node.ints("steps", 4, [1]) == [1]:
            return sizes[starts[0] : ends[0]]
    return None


def _sizes_or_unknowns(context: Context, tensor: Tensor) -> Shape | None:
    sizes = sizes_of(tensor)
    length = tensor.shape[0] if tensor.shape else None
    if sizes is None and isinstance(length, int) and length <= _MAX_SHAPE_ELEMENTS:
        return tuple(UNTRACED + context.symbol() for _ in range(length))
    return sizes
