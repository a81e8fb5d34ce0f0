"""Simplify tensors that take only their shape from another, as zeros_like and randn_like do.

Left as they are, they make a conv's residual depend on the conv's own result.
"""

import math

import numpy as np
import onnx

from onnxfuse.analysis.numerics import numpy_type
from onnxfuse.ir.graph import FLOAT_TYPES, Constant, Graph, Node, Shape, Tensor
from onnxfuse.ir.reshaping import add_shape, is_disputed
from onnxfuse.ir.shapes import broadcast_size
from onnxfuse.ir.size_vectors import sizes_of

_NEUTRAL = {"Add": 0.0, "Sub": 0.0, "Mul": 1.0, "Div": 1.0}
_MAX_STEPS = 4


def idle_operand(graph: Graph, node: Node) -> int | None:
    """The position of the zeros that the node adds, or of the ones that it multiplies by."""
    if node.op not in _NEUTRAL or node.outputs[0].dtype not in FLOAT_TYPES:
        return None
    for index in (1, 0) if node.op in ("Add", "Mul") else (1,):
        fill, other = _fill(node.inputs[index]), node.inputs[1 - index].shape
        if fill and fill[0] == _NEUTRAL[node.op] and other and len(fill[1]) <= len(other):
            pairs = zip(reversed(fill[1]), reversed(other), strict=False)
            if all(broadcast_size(graph.context, size, kept) == kept for size, kept in pairs):
                return index
    return None


def _fill(tensor: Tensor, steps: int = _MAX_STEPS) -> tuple[float, Shape] | None:
    """The value and shape of a whole map that holds 0 or 1 everywhere."""
    if isinstance(tensor, Constant):
        # Per-channel constants fold into weights, and need not be read here.
        if math.prod(tensor.shape[2:]) < 2 or sum(size > 1 for size in tensor.shape) < 2:
            return None
        values = tensor.array
        first = values.flat[0] if values.size else None
        return (float(first), tensor.shape) if first in (0, 1) and (values == first).all() else None
    node = tensor.producer
    if node is None or not steps:
        return None
    value, shape = None, None
    if node.kind == "ConstantOfShape":
        given = node.attrs.get("value")
        value = np.zeros(1) if given is None else onnx.numpy_helper.to_array(given.t)
        shape = sizes_of(node.inputs[0])
    elif node.kind == "Expand":
        value, shape = node.constant(0), sizes_of(node.inputs[1])
    elif node.kind in ("Cast", "Neg", "Exp") and (inner := _fill(node.inputs[0], steps - 1)):
        return (float(node.op == "Exp"), inner[1]) if inner[0] == 0 else None
    if value is None or shape is None or value.size != 1 or value.ndim > len(shape):
        return None
    return (float(value.item()), shape) if value.item() in (0, 1) else None


def detach_noise(graph: Graph) -> None:
    """Give the noise that is added to a conv's result only that result's shape to read."""
    for node in list(graph.nodes):
        if node.kind not in ("RandomNormalLike", "RandomUniformLike"):
            continue
        x = node.inputs[0]
        if not x.shape or x.producer is None or x.producer.kind not in ("Conv", "ConvTranspose"):
            continue
        if all(isinstance(size, int) for size in x.shape):
            attrs = {"dtype": x.dtype, **node.attrs, "shape": list(x.shape)}
            graph.add(node.op.removesuffix("Like"), [], node.outputs, attrs, [node])
        elif graph.version >= 8 and not is_disputed(graph, x.shape):
            zero = graph.constant(f"{x.name}_zero", np.zeros((), numpy_type(x.dtype)))
            node.inputs[0] = blank = graph.variable(f"{x.name}_blank", x.dtype, x.shape)
            graph.add("Expand", [zero, add_shape(graph, x)], [blank])
    graph.tidy()
