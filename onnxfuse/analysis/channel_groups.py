"""Find the tensors whose channels must be laid out alike.

Tensors joined by per-channel ops form a group, with one channel count. A ChannelConcat or
ChannelSplit makes one group a range of another, and the groups so linked form a family.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from onnxfuse.analysis.features import NORM_DATA
from onnxfuse.ir.graph import FLOAT_TYPES, Graph, Node, Tensor
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input

_PER_CHANNEL_OPS = (schema.POOL, schema.GLOBAL_POOL, schema.SPATIAL_RESIZE)
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")

# Tensors of one node that belong to one group.
_Side = list[Tensor]


@dataclass(eq=False)
class Group:
    tensors: list[Tensor]
    #: 0 unless all the tensors have one known count.
    channels: int
    #: Whether something that cannot be rewritten makes or sees one of the tensors.
    is_fixed: bool
    #: Each linked group, with the number that it gives to this one's channel 0.
    links: list[tuple[Group, int]] = field(default_factory=list)

    @property
    def unit(self) -> int:
        """The runs of channels that have to stay whole, because a norm takes them together."""
        readers = (node for tensor in self.tensors for node in tensor.readers)
        return math.lcm(*(node.attrs.get("group_channels", 1) for node in readers if node.kind))


def channel_families(graph: Graph) -> list[list[Group]]:
    groups = _groups(graph)
    for node in graph.nodes:
        for whole, part, start in _ranges(node):
            groups[part].links.append((groups[whole], start))
            groups[whole].links.append((groups[part], -start))
    # A LayerNorm can leave out only channels at the end of its rows, and parts may add others.
    for group in (groups.get(n.inputs[0]) for n in graph.nodes if n.kind == schema.LAYER_NORM):
        if group is not None and group.links:
            group.is_fixed = True
    families, seen = [], set()
    for first in groups.values():
        if first not in seen:
            seen.add(first)
            families.append(family := [first])
            for group in family:  # The list grows as it is read.
                fresh = dict.fromkeys(other for other, _ in group.links if other not in seen)
                family += fresh
                seen.update(fresh)
    return families


def is_depthwise(node: Node) -> bool:
    weight = node.inputs[Input.W].shape
    return weight is not None and weight[-1] == 1 and 1 < node.attrs.get("group", 1) == weight[0]


def _channels(tensor: Tensor) -> int:
    count = tensor.shape[-1] if tensor.shape and tensor.dtype in FLOAT_TYPES else 0
    return count if isinstance(count, int) else 0


def _ranges(node: Node) -> list[tuple[Tensor, Tensor, int]]:
    """The whole tensor, the part and the part's first channel, for each part that a node copies."""
    ranges: list[tuple[Tensor, Tensor, int]] = []
    if node.kind == schema.CHANNEL_SPLIT:
        parts = zip(node.outputs, node.attrs["starts"], strict=True)
        ranges += [(node.inputs[0], part, start) for part, start in parts]
    elif node.kind == schema.CHANNEL_CONCAT:
        start = 0
        for part in node.inputs:
            ranges.append((node.outputs[0], part, start))
            start += _channels(part)
    return ranges


def _keeps_last_axis(reshape: Node) -> bool:
    """Whether a reshape regroups only the other axes, and would for any number of channels."""
    x = reshape.inputs[0]
    if not 1 < _channels(x) == _channels(reshape.outputs[0]):
        return False
    if reshape.kind != "Reshape":
        return True
    target = reshape.constant(1)
    # A 0 copies the input's size on that axis.
    return target is not None and target.ndim == 1 and 0 not in target[len(x.shape or ()) - 1 : -1]


def _sides(node: Node) -> list[_Side]:
    """The node's tensors that may be padded, each as often as the node names it."""
    if node.kind == schema.SPATIAL_RESIZE and "layout" in node.attrs:
        return []
    if node.kind in _PER_CHANNEL_OPS or (node.kind in _RESHAPES and _keeps_last_axis(node)):
        return [[node.inputs[0], node.outputs[0]]]
    if node.kind in (schema.CHANNEL_CONCAT, schema.CHANNEL_SPLIT):
        return [[tensor] for tensor in (*node.inputs, *node.outputs)]
    if node.kind == schema.CHANNEL_GATHER:
        return [[node.inputs[0]], [node.outputs[0]]]
    if node.kind == schema.NORM_STATISTICS:
        return [[*filter(None, map(node.input, NORM_DATA)), node.outputs[0]]]
    if node.kind not in schema.EPILOGUE_OPS:
        return []
    reads = list(filter(None, map(node.input, (Input.X, Input.INPUT_GATE, Input.INPUT_NORM))))
    y, z = node.outputs[0], node.input(Input.Z)
    writes: _Side = [y] if z is None or (z.shape and z.shape[-1] == 1) else [y, z]
    is_last = "input_layout" not in node.attrs
    stores_filters = not node.attrs.keys() & schema.STORE_ATTRIBUTES
    if node.kind == schema.POINTWISE or (is_depthwise(node) and is_last and stores_filters):
        return [reads + writes]
    if node.attrs.get("group", 1) == 1:
        return [reads] * is_last + [writes] * stores_filters
    return []


def _groups(graph: Graph) -> dict[Tensor, Group]:
    sides: dict[Tensor, list[_Side]] = {}
    is_hybrid = any(node.kind == schema.FUSED_ATTENTION for node in graph.nodes)
    for node in graph.nodes:
        is_odd_norm = is_hybrid and node.kind == schema.LAYER_NORM and _channels(node.inputs[0]) % 8
        for side in [[node.inputs[0], node.outputs[0]]] if is_odd_norm else _sides(node):
            for tensor in side:
                sides.setdefault(tensor, []).append(side)

    def is_fixed(tensor: Tensor) -> bool:
        is_known = len(sides[tensor]) == 1 + len(tensor.readers)
        return tensor.is_output or tensor.producer is None or not is_known

    groups: dict[Tensor, Group] = {}
    for first in sides:
        if first in groups:
            continue
        tensors, seen = [first], {first}
        for tensor in tensors:  # The list grows as it is read.
            fresh = dict.fromkeys(t for side in sides[tensor] for t in side if t not in seen)
            tensors += fresh
            seen.update(fresh)
        counts = set(map(_channels, tensors))
        group = Group(tensors, counts.pop() if len(counts) == 1 else 0, any(map(is_fixed, tensors)))
        groups |= dict.fromkeys(tensors, group)
    return groups
