"""Lay attention's heads out for its kernel: on whole vectors, and from one product where they can.

Heads are filled up with zeros, which add nothing to a score and give zeros in the result. The
layers on each side make and skip them in their weights. Where there is none, a ChannelGather does.
"""

import numpy as np

from onnxfuse.analysis.arrangements import shape_of
from onnxfuse.analysis.features import features, weight_shape
from onnxfuse.ir.graph import FLOAT, Array, Graph, Node, Tensor, Variable
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input

# The elements of 16 bytes, in the types that attention is fused in.
_VECTOR = 8
_DENSE = {"X", "W", "B", "strides", "dilations", "pads", "auto_pad", "group"}
_SIZES = ("key_channels", "key_channels", "value_channels")


def pack_heads(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.kind == schema.FUSED_ATTENTION:
            _pack_operands(graph, node)
            _pad_result(graph, node)
            for name in _SIZES[1:]:
                node.attrs[name] = _whole(node.attrs[name])
    graph.tidy()


def _whole(channels: int) -> int:
    return channels + -channels % _VECTOR


def _channels(heads: int, start: int, step: int, size: int) -> Array:
    """Where each channel of the filled heads comes from, or -1."""
    within = np.arange(_whole(size))
    return np.where(within < size, start + np.arange(heads)[:, None] * step + within, -1).ravel()


def _take(values: Array, channels: Array, axis: int) -> Array:
    result = values.take(channels, axis)
    np.moveaxis(result, axis, 0)[channels < 0] = 0
    return result


def _is_dense(node: Node) -> bool:
    return node.kind in (schema.FUSED_GEMM, schema.FUSED_CONV) and node.attrs.get("group", 1) == 1


def _own_layer(x: Tensor, attention: Node) -> Node | None:
    layer = x.producer
    if layer is None or not _is_dense(layer) or not features(layer) <= _DENSE:
        return None
    return layer if x.may_disappear_into([attention]) and not layer.keep_fp32 else None


def _pack_operands(graph: Graph, node: Node) -> None:
    attrs = node.attrs
    layers = [_own_layer(x, node) for x in node.inputs[:3]]
    # Operands that one node can make: from sibling layers, or else from one tensor.
    groups: dict[object, list[int]] = {}
    for index, (x, layer) in enumerate(zip(node.inputs, layers, strict=False)):
        key: object = x
        if layer is not None and graph.context.block_fusion:
            key = (layer.inputs[0], repr((layer.op, layer.attrs, weight_shape(layer)[1:])))
        groups.setdefault(key, []).append(index)
    for indices in groups.values():
        sources = [node.inputs[i] for i in indices]
        spans = [(attrs["starts"][i], attrs["steps"][i], attrs[_SIZES[i]]) for i in indices]
        sizes = [int(shape_of(sources[0])[-1]), *(size for span in spans for size in span)]
        if len(set(sources)) == 1 and not any(size % _VECTOR for size in sizes):
            continue
        channels = [_channels(attrs["heads"], *span) for span in spans]
        y = _with_channels(graph, sources[0], sum(map(len, channels)))
        if own := [layer for i in indices if (layer := layers[i])]:
            _merge(graph, own, channels, y)
        else:
            _gather(graph, sources[0], np.concatenate(channels), y)
        for position, index in enumerate(indices):
            node.inputs[index] = y
            attrs["starts"][index] = sum(map(len, channels[:position]))
            attrs["steps"][index] = _whole(attrs[_SIZES[index]])


def _with_channels(graph: Graph, x: Tensor, channels: int) -> Variable:
    y = graph.variable(f"{x.name}_heads", x.dtype, (*shape_of(x)[:-1], channels))
    y.in_region = True
    return y


def _gather(graph: Graph, x: Tensor, channels: Array, y: Variable) -> None:
    indices = graph.constant(f"{y.name}_channels", channels.astype(np.int32))
    graph.add(schema.CHANNEL_GATHER, [x, indices], [y])


def _merge(graph: Graph, layers: list[Node], channels: list[Array], y: Variable) -> None:
    """Replace layers by one that has the given filters of each."""

    def joined(index: int, dtype: int) -> Tensor:
        given = (layer.constant(index) for layer in layers)
        parts = [
            np.zeros(len(own), np.float32) if values is None else _take(values, own, 0)
            for values, own in zip(given, channels, strict=True)
        ]
        return graph.constant(f"{y.name}_{Input(index).name}", np.concatenate(parts), dtype)

    first, distinct = layers[0], list(dict.fromkeys(layers))
    has_bias = any(layer.input(Input.B) for layer in layers)
    weight = joined(Input.W, first.inputs[Input.W].dtype)
    inputs = [first.inputs[Input.X], weight, joined(Input.B, FLOAT) if has_bias else None]
    graph.add(first.op, inputs, [y], first.attrs, distinct)
    if len(distinct) > 1:
        graph.context.report.blocks["projections of one input as one product"] += 1


def _pad_result(graph: Graph, node: Node) -> None:
    y, size = node.outputs[0], node.attrs["value_channels"]
    if size == _whole(size):
        return
    channels = _channels(node.attrs["heads"], 0, size, size)
    node.outputs[0] = padded = _with_channels(graph, y, len(channels))
    layer = y.sole_reader
    if layer is None or not _is_dense(layer) or layer.inputs[Input.X] is not y:
        _gather(graph, padded, np.flatnonzero(channels >= 0), y)
        return
    weight, values = layer.inputs[Input.W], layer.constant(Input.W)
    assert values is not None
    layer.inputs[Input.X] = padded
    layer.inputs[Input.W] = graph.constant(
        f"{weight.name}_heads", _take(values, channels, -1), weight.dtype
    )
