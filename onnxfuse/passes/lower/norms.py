"""Turn the layer norms in a region into LayerNorm, whether they are one op or spelled out."""

import math
from dataclasses import dataclass

import numpy as np

from onnxfuse.analysis.activations import channel_vector, scalar
from onnxfuse.ir.graph import FLOAT, FLOAT_TYPES, Array, Graph, Node, Tensor
from onnxfuse.ops import schema


@dataclass(frozen=True)
class _Norm:
    x: Tensor
    epsilon: float
    scale: Array
    bias: Array | None
    #: The nodes that compute it. The last one gives the result.
    nodes: tuple[Node, ...]


def lower_norms(graph: Graph) -> None:
    for node in list(graph.nodes):
        match = _MATCHERS.get(node.kind)
        norm = match(node) if match else None
        if norm is None or not 0 <= norm.epsilon < math.inf:
            continue
        y = norm.nodes[-1].outputs[0]
        vectors = [
            graph.constant(f"{y.name}_{role}", values, FLOAT)
            for role, values in (("scale", norm.scale), ("bias", norm.bias))
            if values is not None
        ]
        attrs = {"epsilon": float(norm.epsilon)}
        graph.add(schema.LAYER_NORM, [norm.x, *vectors], [y], attrs, norm.nodes)
        y.in_region = True
    graph.tidy()


def _channels(x: Tensor) -> int:
    """The length of the last axis, or 0 if LayerNorm is not for this tensor."""
    if not x.in_region or x.dtype not in FLOAT_TYPES or not x.shape or not 2 <= len(x.shape) <= 5:
        return 0
    return x.shape[-1] if isinstance(x.shape[-1], int) else 0


def _is_last_axis(axes: list[int] | None, x: Tensor) -> bool:
    return axes in ([-1], [len(x.shape or ()) - 1])


def _match_op(node: Node) -> _Norm | None:
    x, addend = node.inputs[0], node.input(2)
    if not _channels(x) or not _is_last_axis([node.attrs.get("axis", -1)], x):
        return None
    if any(tensor.readers or tensor.is_output for tensor in node.outputs[1:]):
        return None
    scale = channel_vector(node.inputs[1], x)
    bias = None if addend is None else channel_vector(addend, x)
    if scale is None or (addend is not None and bias is None):
        return None
    return _Norm(x, node.attrs.get("epsilon", 1e-5), scale, bias, (node,))


def _match_spelled(div: Node) -> _Norm | None:
    """(x - mean(x)) / sqrt(mean((x - mean(x)) ^ 2) + epsilon), with any scale and bias after it."""
    centring, root = _centring(div.inputs[0]), _made_by(div.inputs[1], "Sqrt")
    add = _made_by(root.inputs[0], "Add") if root else None
    if not centring or root is None or add is None:
        return None
    x = centring[0].inputs[0]
    rank = len(x.shape or ())
    variance, constant = add.inputs[:: 1 if scalar(add.inputs[0], rank) is None else -1]
    mean, epsilon = _mean(variance), scalar(constant, rank)
    square = mean.inputs[0].producer if mean else None
    if mean is None or epsilon is None or square is None or not _is_square(square, rank):
        return None
    again = _centring(square.inputs[0])  # Some models subtract the mean twice.
    if not again or again[0].inputs[0] is not x:
        return None
    nodes = list(dict.fromkeys([*centring, *again, square, mean, add, root, div]))
    if not all(node.outputs[0].may_disappear_into(nodes) for node in nodes[:-1]):
        return None
    vectors: dict[str, Array] = {}
    for op in ("Mul", "Add"):
        y = nodes[-1].outputs[0]
        if (reader := y.sole_reader) is not None and reader.kind == op:
            values = channel_vector(reader.inputs[reader.inputs[0] is y], x)
            if values is not None:
                vectors[op] = values
                nodes.append(reader)
    scale = vectors.get("Mul", np.ones(_channels(x)))
    return _Norm(x, epsilon, scale, vectors.get("Add"), tuple(nodes))


def _made_by(tensor: Tensor, op: str) -> Node | None:
    node = tensor.producer
    return node if node is not None and node.kind == op else None


def _mean(tensor: Tensor) -> Node | None:
    """The tensor's producer, if that averages the last axis and keeps it."""
    node = _made_by(tensor, "ReduceMean")
    if node is None or node.attrs.get("keepdims", 1) != 1:
        return None
    return node if _is_last_axis(node.ints("axes", 1), node.inputs[0]) else None


def _centring(tensor: Tensor) -> tuple[Node, ...]:
    """The two nodes that make the tensor as x - mean(x), or none."""
    sub = _made_by(tensor, "Sub")
    mean = _mean(sub.inputs[1]) if sub else None
    if sub is None or mean is None or mean.inputs[0] is not sub.inputs[0]:
        return ()
    return (mean, sub) if _channels(sub.inputs[0]) else ()


def _is_square(node: Node, rank: int) -> bool:
    if node.kind == "Pow":
        return scalar(node.inputs[1], rank) == 2
    return node.kind == "Mul" and node.inputs[0] is node.inputs[1]


_MATCHERS = {"LayerNormalization": _match_op, "Div": _match_spelled}
