"""Turn the layer norms of a region or a hybrid network into LayerNorm, in either spelling."""

import math
from dataclasses import dataclass

import numpy as np

from onnxfuse.analysis.activations import channel_vector, scalar
from onnxfuse.analysis.hybrids import has_tokens
from onnxfuse.analysis.patterns import Pattern, matches, op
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
    is_hybrid = has_tokens(graph)
    for node in list(graph.nodes):
        match = _MATCHERS.get(node.kind)
        norm = match(node) if match else None
        if norm is None or not 0 <= norm.epsilon < math.inf:
            continue
        if not (is_hybrid or norm.x.in_region):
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
    if x.dtype not in FLOAT_TYPES or not x.shape or not 2 <= len(x.shape) <= 5:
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


def _averages_last_axis(mean: Node) -> bool:
    keeps_axis = mean.attrs.get("keepdims", 1) == 1
    return keeps_axis and _is_last_axis(mean.ints("axes", 1), mean.inputs[0])


def _squares(power: Node) -> bool:
    return scalar(power.inputs[1], len(power.inputs[0].shape or ())) == 2


_CENTRED = op("Sub", "x", op("ReduceMean", "x", where=_averages_last_axis))
_SQUARE: Pattern = [op("Pow", _CENTRED, where=_squares), op("Mul", _CENTRED, _CENTRED)]
_VARIANCE = op("ReduceMean", _SQUARE, where=_averages_last_axis)
_NORMALIZED = op("Div", _CENTRED, op("Sqrt", op("Add", _VARIANCE, "epsilon")))


def _match_spelled(div: Node) -> _Norm | None:
    """The formula that ends at this node, with any scale and bias after it."""
    found = next(matches(_NORMALIZED, div.outputs[0]), None)
    if found is None or not found.is_private or not _channels(x := found.tensors["x"]):
        return None
    epsilon = scalar(found.tensors["epsilon"], len(x.shape or ()))
    if epsilon is None:
        return None
    nodes, vectors = list(found.nodes), {}
    for kind in ("Mul", "Add"):
        y = nodes[-1].outputs[0]
        if (reader := y.sole_reader) is not None and reader.kind == kind:
            values = channel_vector(reader.inputs[reader.inputs[0] is y], x)
            if values is not None:
                vectors[kind] = values
                nodes.append(reader)
    scale = vectors.get("Mul", np.ones(_channels(x)))
    return _Norm(x, epsilon, scale, vectors.get("Add"), tuple(nodes))


_MATCHERS = {"LayerNormalization": _match_op, "Div": _match_spelled}
