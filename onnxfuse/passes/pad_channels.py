"""Pad odd channel counts to whole 16-byte vectors, where that needs no extra node.

Tensors joined by per-channel ops form a group with one channel count. A group is padded if only
our ops touch it. The convs that write it gain zero filters and those that read it gain zero
weights, so an added channel holds a finite value that reaches no real one.
"""

from dataclasses import replace

import numpy as np

from onnxfuse import schema
from onnxfuse.ir.graph import Constant, Graph, Node, Tensor, Variable
from onnxfuse.passes.numerics import numpy_type
from onnxfuse.schema import Input, TensorOrigin

_VECTOR_BYTES = 16
_PER_CHANNEL_OPS = (schema.POOL, schema.GLOBAL_POOL, schema.SPATIAL_RESIZE)


def pad_channels(graph: Graph) -> None:
    sides = {node: _sides(node) for node in graph.nodes if node.domain == schema.DOMAIN}
    padded: dict[Tensor, int] = {}
    seen: set[Tensor] = set()
    for node in sides:
        if node.outputs[0] not in seen:
            group = _group(node.outputs[0], sides)
            seen.update(group)
            if channels := _padded_count(group, sides):
                padded |= dict.fromkeys(group, channels)
    for node in sides:
        if sides[node]:
            _pad_constants(graph, node, padded)
    for tensor, channels in padded.items():
        _widen(graph, tensor, channels)
    graph.tidy()


def _is_depthwise(node: Node) -> bool:
    weight = node.inputs[Input.W].shape
    return weight is not None and weight[-1] == 1 and 1 < node.attrs.get("group", 1) == weight[0]


def _sides(node: Node) -> list[list[Tensor]]:
    """The sets of a node's tensors that must be padded together. Any other tensor cannot be."""
    x, y = node.inputs[0], node.outputs[0]
    if node.op in _PER_CHANNEL_OPS:
        return [[x, y]]
    if node.op not in schema.EPILOGUE_OPS:
        return []
    reads = [t for t in (x, node.input(Input.INPUT_GATE)) if t is not None]
    z = node.input(Input.Z)
    writes = [y] if z is None or (z.shape and z.shape[-1] == 1) else [y, z]
    is_last = "input_layout" not in node.attrs
    if node.op == schema.POINTWISE or (_is_depthwise(node) and is_last):
        return [reads + writes]
    if node.attrs.get("group", 1) == 1:
        return [reads, writes] if is_last else [writes]
    return []


def _group(start: Tensor, sides: dict[Node, list[list[Tensor]]]) -> list[Tensor]:
    group, members = [start], {start}
    for tensor in group:  # The list grows as it is read.
        for node in (*tensor.inputs, *tensor.readers):
            for side in sides.get(node, ()):
                fresh = [t for t in side if t not in members] if tensor in side else []
                group += dict.fromkeys(fresh)
                members.update(fresh)
    return group


def _padded_count(group: list[Tensor], sides: dict[Node, list[list[Tensor]]]) -> int | None:
    counts = {tensor.shape[-1] if tensor.shape else None for tensor in group}
    channels = counts.pop()
    if counts or not isinstance(channels, int) or channels == 1:
        return None
    for tensor in group:
        if tensor.is_output or tensor.producer is None:
            return None
        for node in (*tensor.inputs, *tensor.readers):
            places = sum(side.count(tensor) for side in sides.get(node, ()))
            if places != (node.inputs + node.outputs).count(tensor):
                return None
    # Convs on 1x1 maps have a kernel of their own, which takes any count.
    if all(set((tensor.shape or ())[1:-1]) <= {1} for tensor in group):
        return None
    multiple = _VECTOR_BYTES // min(numpy_type(tensor.dtype).itemsize for tensor in group)
    return channels + -channels % multiple if channels % multiple else None


def _pad_constants(graph: Graph, node: Node, padded: dict[Tensor, int]) -> None:
    if node.op in _PER_CHANNEL_OPS:
        return
    channels, filters = padded.get(node.inputs[Input.X]), padded.get(node.outputs[0])
    is_depthwise = node.op != schema.POINTWISE and _is_depthwise(node)
    if filters:
        for index in (Input.W, *schema.OUTPUT_VECTORS):
            _pad(graph, node, index, 0, filters)
        if is_depthwise:
            node.attrs["group"] = filters
    if channels:
        for index in schema.INPUT_VECTORS:
            _pad(graph, node, index, 0, channels)
        if node.op != schema.POINTWISE and not is_depthwise:
            _pad(graph, node, Input.W, -1, channels)


def _pad(graph: Graph, node: Node, index: int, axis: int, size: int) -> None:
    constant = node.input(index)
    if isinstance(constant, Constant):
        amounts = [(0, 0)] * len(constant.shape)
        amounts[axis] = (0, size - constant.shape[axis])
        values = np.pad(constant.array, amounts)
        node.inputs[index] = graph.constant(f"{constant.name}_padded", values, constant.dtype)


def _widen(graph: Graph, tensor: Tensor, channels: int) -> None:
    assert isinstance(tensor, Variable)
    assert tensor.shape is not None
    *leading, real = tensor.shape
    if tensor.original:
        tensor.origin = TensorOrigin(tensor.name)
        tensor.name = graph.context.tensor_names.fresh(f"{tensor.name}_padded")
    if tensor.origin is not None:
        tensor.origin = replace(tensor.origin, channels=int(real))
    tensor.shape, tensor.declaration, tensor.original = (*leading, channels), None, False
