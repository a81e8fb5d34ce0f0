"""Write the difference of a conv's result and another tensor as a sum, which is a residual.

A denoiser ends in `x - noise`. The minus sign goes into the conv's weights.
"""

import numpy as np

from onnxfuse.analysis.features import features
from onnxfuse.ir.graph import Graph, Node, Tensor, Variable
from onnxfuse.ops import schema


def lower_subtractions(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.kind != "Sub" or not all(isinstance(t, Variable) for t in node.inputs):
            continue
        (left, right), y = node.inputs, node.outputs[0]
        if not left.shape or len(left.shape) != len(right.shape or ()):
            continue
        if _is_convs_own(right, y):
            graph.add("Add", [left, _negated(graph, node, right)], [y], {}, [node])
        elif _is_convs_own(left, y):  # -(-left + right), whose outer sign is the epilogue's scale.
            total, negated = _like(graph, y), _negated(graph, node, left)
            graph.add("Add", [negated, right], [total]).keep_fp32 = node.keep_fp32
            graph.add("Mul", [total, _minus_one(graph, y)], [y], {}, [node])
    graph.tidy()


def _is_convs_own(x: Tensor, difference: Tensor) -> bool:
    """Whether x is a conv's result or its BatchNorm's, for one reader that does not widen it."""
    pairs = zip(x.shape or (), difference.shape or (), strict=False)
    node = x.producer
    if node is None or x.sole_reader is None or any(a == 1 != b for a, b in pairs):
        return False
    if node.kind == schema.POINTWISE and features(node) == {"X", "W", "B"}:
        return _is_convs_own(node.inputs[0], difference)
    return node.kind in schema.CONV_OPS


def _like(graph: Graph, x: Tensor) -> Variable:
    result = graph.variable(f"{x.name}_negated", x.dtype, x.shape)
    result.in_region = True
    return result


def _minus_one(graph: Graph, x: Tensor) -> Tensor:
    return graph.constant(f"{x.name}_sign", np.array(-1.0), x.dtype)


def _negated(graph: Graph, reader: Node, x: Tensor) -> Variable:
    result = _like(graph, x)
    graph.add("Mul", [x, _minus_one(graph, x)], [result]).keep_fp32 = reader.keep_fp32
    return result
