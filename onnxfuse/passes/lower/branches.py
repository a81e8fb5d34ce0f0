"""Sum the parallel linear branches of one tensor into a single conv.

FastViT, MobileOne and RepVGG are trained, and often exported, with convs of several sizes and a
BatchNorm side by side. Each window is centred in the largest, and the weights are added up.
"""

from dataclasses import dataclass, field

import numpy as np

from onnxfuse.analysis.activations import channel_vector
from onnxfuse.analysis.features import features, weight_shape
from onnxfuse.analysis.numerics import in_range
from onnxfuse.ir.graph import FLOAT, Array, Graph, Node, Tensor
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input

_PLAIN = {"X", "W", "B", "strides", "dilations", "pads", "group"}
# Bounds the walk from each sum, so that the pass takes linear time.
_MAX_NODES = 32


@dataclass
class _Sum:
    """Each term is a tensor, or a conv of one, times a factor for each channel."""

    bias: Array
    terms: list[tuple[Tensor, Node | None, Array]] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)


def merge_branches(graph: Graph) -> None:
    if not graph.context.block_fusion:
        return
    for node in graph.nodes[::-1]:
        y = node.outputs[0] if node.kind in ("Add", "Sub") else None
        if y is not None and y.in_region and y.shape and isinstance(y.shape[-1], int):
            total = _Sum(np.zeros(y.shape[-1]))
            _expand(total, y, np.ones(y.shape[-1]))
            _merge(graph, total)
    graph.tidy()


def _expand(total: _Sum, y: Tensor, factor: Array) -> None:
    node = y.producer
    is_private = not total.nodes or (y.sole_reader and len(total.nodes) < _MAX_NODES)
    if node is None or node.keep_fp32 or not is_private:
        total.terms.append((y, None, factor))
    elif _is_centred(node) and weight_shape(node)[0] == len(factor):
        total.nodes.append(node)
        total.terms.append((node.inputs[Input.X], node, factor))
        total.bias += 0 if (bias := node.constant(Input.B)) is None else factor * bias
    elif operands := _operands(node, y):
        total.nodes.append(node)
        for x, own in operands:
            if x is None:
                total.bias += factor * own
            else:
                _expand(total, x, factor * own)
    else:
        total.terms.append((y, None, factor))


def _is_centred(conv: Node) -> bool:
    if conv.kind != schema.FUSED_CONV or not features(conv) <= _PLAIN:
        return False
    window = weight_shape(conv)[1:-1]
    is_dense = set(conv.attrs["dilations"]) == {1} and all(taps % 2 for taps in window)
    return is_dense and list(conv.attrs.get("pads", ())) == [taps // 2 for taps in window] * 2


def _operands(node: Node, y: Tensor) -> list[tuple[Tensor | None, Array | float]]:
    """A node's result as a sum of tensors times factors. None stands for a tensor of ones."""
    if node.kind == schema.POINTWISE and features(node) == {"X", "W", "B"}:
        scale, shift = node.constant(Input.W), node.constant(Input.B)
        return [] if scale is None or shift is None else [(node.inputs[0], scale), (None, shift)]
    if node.kind not in ("Add", "Sub", "Mul"):
        return []
    (a, b), (first, second) = node.inputs, (channel_vector(x, y) for x in node.inputs)
    if node.op == "Mul":
        x, scale = (a, second) if first is None else (b, first)
        return [] if scale is None else [(x, scale)]
    sign = -1.0 if node.op == "Sub" else 1.0
    return [
        (a, 1.0) if first is None else (None, first),
        (b, sign) if second is None else (None, sign * second),
    ]


def _merge(graph: Graph, total: _Sum) -> None:
    convs = [conv for _, conv, _ in total.terms if conv is not None]
    if not convs or len({x for x, _, _ in total.terms}) > 1:
        return
    largest = max(convs, key=weight_shape)
    shape, group = weight_shape(largest), largest.attrs["group"]
    # An epilogue adds one unscaled tensor for free, and a dense pair may be a projection shortcut.
    # A strided pair with two windows is RepVGG's, whose smaller one then costs nothing.
    is_strided = max(largest.attrs["strides"]) > 1 and len(set(map(weight_shape, convs))) > 1
    is_scaled = any(conv is None and (factor != 1).any() for _, conv, factor in total.terms)
    pair_gains = is_scaled or ((group > 1 or is_strided) and len(convs) > 1)
    if len(total.terms) < (2 if pair_gains else 3):
        return
    if any(
        (conv.attrs["strides"], conv.attrs["group"]) != (largest.attrs["strides"], group)
        or any(own > size for own, size in zip(weight_shape(conv), shape, strict=True))
        for conv in convs
    ):
        return
    keeps_shape = set(largest.attrs["strides"]) == {1} and shape[0] == shape[-1] * group
    if len(convs) < len(total.terms) and not keeps_shape:
        return
    weight = np.zeros(shape)
    for _, conv, factor in total.terms:
        own = _identity(shape) if conv is None else np.asarray(conv.constant(Input.W), np.float64)
        margins = [((size - part) // 2,) * 2 for size, part in zip(shape, own.shape, strict=True)]
        weight += np.pad(own * factor.reshape(-1, *[1] * (len(shape) - 1)), margins)
    dtype, y = largest.inputs[Input.W].dtype, total.nodes[0].outputs[0]
    if in_range(weight, graph.context.target_type or dtype) and in_range(total.bias, FLOAT):
        inputs = [
            largest.inputs[Input.X],
            graph.constant(f"{y.name}_weight", weight.astype(np.float32), dtype),
            graph.constant(f"{y.name}_bias", total.bias, FLOAT),
        ]
        graph.add(schema.FUSED_CONV, inputs, [y], largest.attrs, [largest, *total.nodes])
        graph.context.report.blocks["parallel branches as one convolution"] += 1


def _identity(shape: tuple[int, ...]) -> Array:
    """The weights of a 1x1 conv that changes nothing, in the groups of a conv of this shape."""
    filters, *window, channels = shape
    return np.tile(np.eye(channels), (filters // channels, 1)).reshape(
        filters, *[1] * len(window), -1
    )
