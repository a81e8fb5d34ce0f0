"""Pad channels to whole cache lines, sectors or 16-byte vectors, where that needs no extra node.

A group of tensors is cut wherever a part of a Concat or Split starts or ends, in any group of its
family. Each segment between cuts is padded, so a part is still one range of its whole, and an
aligned one.

An added channel is a copy of a real one from its segment, and the convs that read them share that
channel's weights between the copies. Zero weights would not do: zero times infinity is NaN.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import numpy as np

from onnxfuse.analysis.channel_groups import Group, channel_families, is_depthwise
from onnxfuse.analysis.channel_ranges import VECTOR_BYTES
from onnxfuse.analysis.numerics import numpy_type
from onnxfuse.ir.graph import Array, Constant, Graph, Node, Tensor, Variable
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input, TensorOrigin
from onnxfuse.passes.conditions import types_are_final
from onnxfuse.passes.phase import needs

# Bounds the work for each part of a Concat or Split, so that the pass takes linear time.
_MAX_SEGMENTS = 128
# A tensor may grow by this factor, and one vector more.
_MAX_GROWTH = 1.5
# Pixels that straddle the GPU's cache lines, or its memory sectors, cost more than a few more
# channels do. Each entry is a size in bytes, and the growth that it is worth.
_BOUNDARIES = ((128, 1.07), (32, 1.34))
# Convs on 1x1 maps have a kernel of their own, which reads this many channels as fast one by one.
_MAX_UNPADDED_FLAT = 32


@dataclass(frozen=True)
class _Padding:
    """A group's channels, as segments that are each filled up to a multiple."""

    #: From 0 to the channel count, in order.
    cuts: tuple[int, ...]
    multiple: int

    @property
    def real(self) -> int:
        return self.cuts[-1]

    @property
    def width(self) -> int:
        return self.offset(self.real)

    def offset(self, cut: int) -> int:
        """Where a cut lies after padding."""
        return cut + sum((a - b) % self.multiple for a, b in pairwise(self.cuts) if b <= cut)

    def holes(self) -> list[tuple[int, int]]:
        """The start and end of each run of padding."""
        holes, reached = [], 0
        for first, last in pairwise(self.cuts):
            start = reached + last - first
            reached = start + -start % self.multiple
            holes += [(start, reached)] if start < reached else []
        return holes

    def keeps_whole(self, unit: int) -> bool:
        """Whether each run of `unit` channels is, after padding, such a run or a copy of one."""
        return not any(edge % unit for edge in (*self.cuts, *chain(*self.holes())))

    def positions(self) -> Array:
        """Where each real channel lies after padding."""
        is_real = np.ones(self.width, bool)
        for start, end in self.holes():
            is_real[start:end] = False
        return np.flatnonzero(is_real)

    def sources(self) -> Array:
        """The real channel that each channel holds after padding."""
        segments = [np.arange(first, last) for first, last in pairwise(self.cuts)]
        return np.concatenate([np.resize(s, len(s) + -len(s) % self.multiple) for s in segments])

    def repeat(self, values: Array, axis: int) -> Array:
        return values.take(self.sources(), axis)

    def share(self, weights: Array, dtype: int) -> Array:
        """Divide each column among its channel's copies, so that the parts add up to it exactly.

        A copy gets a power-of-two fraction, and the real channel what is left.
        """
        sources = self.sources()
        result = self.repeat(np.asarray(weights, numpy_type(dtype)), -1)
        for channel in np.flatnonzero(np.bincount(sources) > 1):
            real, *copies = np.flatnonzero(sources == channel)
            whole = result[..., real].astype(np.float64)
            parts = 1 << len(copies).bit_length()
            # As many copies take two parts as leaves one for the real channel.
            shares = np.where(np.arange(len(copies)) < parts - len(copies) - 1, 2, 1) / parts
            result[..., copies] = whole[..., None] * shares
            given = result[..., copies].astype(np.float64).sum(axis=-1)
            with np.errstate(invalid="ignore"):
                result[..., real] = np.where(np.isfinite(whole), whole - given, whole)
        return result


@needs(types_are_final)
def pad_channels(graph: Graph) -> None:
    padded: dict[Tensor, _Padding] = {}
    for family in channel_families(graph):
        for group, padding in _plan(family).items():
            padded |= dict.fromkeys(group.tensors, padding)
    for node in graph.nodes:
        if any(tensor in padded for tensor in (*node.inputs, *node.outputs)):
            _pad_node(graph, node, padded.get(node.inputs[0]), padded.get(node.outputs[0]))
    for tensor, padding in padded.items():
        _widen(graph, tensor, padding)
    graph.tidy()


def _plan(family: list[Group]) -> dict[Group, _Padding]:
    """The groups that grow. Their layouts depend on each other, so one obstacle leaves them all."""
    counts = {group.channels for group in family}
    tensors = [tensor for group in family for tensor in group.tensors]
    is_flat = all(set((tensor.shape or ())[1:-1]) <= {1} for tensor in tensors)
    if 0 in counts or max(counts) <= (_MAX_UNPADDED_FLAT if is_flat else 1):
        return {}
    element_bytes = min(numpy_type(tensor.dtype).itemsize for tensor in tensors)
    cuts = {group: tuple(sorted(own)) for group, own in _cuts(family).items()}

    def padded_to(size: int) -> dict[Group, _Padding]:
        paddings = {group: _Padding(own, size // element_bytes) for group, own in cuts.items()}
        return {group: padding for group, padding in paddings.items() if padding.holes()}

    for size, growth in () if is_flat else _BOUNDARIES:
        paddings = padded_to(size)
        if all(
            _may_take(group, padding) and padding.width <= growth * padding.real
            for group, padding in paddings.items()
        ):
            return paddings
    vectors = padded_to(VECTOR_BYTES)
    for group, padding in vectors.items():
        limit = _MAX_GROWTH * padding.real + padding.multiple
        if not _may_take(group, padding) or padding.width > limit:
            return {}
    return vectors


def _may_take(group: Group, padding: _Padding) -> bool:
    return not group.is_fixed and padding.keeps_whole(group.unit)


def _cuts(family: list[Group]) -> dict[Group, set[int]]:
    """Carry both ends of each group to every group that holds them. Empty if there are too many."""
    cuts = {group: {0, group.channels} for group in family}
    pending = [(group, cut) for group in family for cut in cuts[group]]
    while pending:
        group, cut = pending.pop()
        for other, shift in group.links:
            if 0 < cut + shift < other.channels and cut + shift not in cuts[other]:
                if len(cuts[other]) > _MAX_SEGMENTS:
                    return {}
                cuts[other].add(cut + shift)
                pending.append((other, cut + shift))
    return cuts


def _pad_node(graph: Graph, node: Node, read: _Padding | None, written: _Padding | None) -> None:
    """Adjust a node's constants and attributes to its first input's and first output's padding."""
    if node.kind in schema.EPILOGUE_OPS:
        _pad_weights(graph, node, read, written)
    elif node.kind in (schema.NORM_STATISTICS, schema.LAYER_NORM) and read:
        for index in (1, 2):
            _pad(graph, node, index, lambda c: read.repeat(c.array, 0))
        if node.kind == schema.LAYER_NORM:
            node.attrs["counted_channels"] = read.real
    elif node.kind == schema.CHANNEL_SPLIT and read:
        for name in ("starts", "ends"):
            node.attrs[name] = [read.offset(cut) for cut in node.attrs[name]]
    elif node.kind == schema.CHANNEL_GATHER:
        indices = node.constant(1)
        assert indices is not None
        indices = np.where(indices < 0, -1, read.positions()[indices]) if read else indices
        indices = written.repeat(indices, 0) if written else indices
        node.inputs[1] = graph.constant(f"{node.inputs[1].name}_padded", indices.astype(np.int32))
    elif node.kind == "Reshape" and written:
        target = node.constant(1)
        assert target is not None
        node.inputs[1] = graph.ints(f"{node.inputs[1].name}_padded", [*target[:-1], written.width])


def _pad_weights(graph: Graph, node: Node, read: _Padding | None, written: _Padding | None) -> None:
    is_dense = node.kind != schema.POINTWISE and not is_depthwise(node)
    if written:
        for index in (Input.W, *schema.OUTPUT_VECTORS):
            _pad(graph, node, index, lambda c: written.repeat(c.array, 0))
        if not is_dense and node.kind != schema.POINTWISE:
            node.attrs["group"] = written.width
    if read:
        for index in schema.INPUT_VECTORS:
            _pad(graph, node, index, lambda c: read.repeat(c.array, 0))
        if is_dense:
            _pad(graph, node, Input.W, lambda c: read.share(c.array, c.dtype))


def _pad(graph: Graph, node: Node, index: int, padded: Callable[[Constant], Array]) -> None:
    constant = node.input(index)
    if isinstance(constant, Constant):
        values = padded(constant)
        node.inputs[index] = graph.constant(f"{constant.name}_padded", values, constant.dtype)


def _widen(graph: Graph, tensor: Tensor, padding: _Padding) -> None:
    assert isinstance(tensor, Variable)
    assert tensor.shape is not None
    width = padding.width
    if tensor.original:
        tensor.origin = TensorOrigin(tensor.name)
        tensor.name = graph.context.tensor_names.fresh(f"{tensor.name}_padded")
    if tensor.origin is not None:
        holes = tuple((start, end) for start, end in padding.holes() if end < width)
        tensor.origin = replace(tensor.origin, channels=padding.real, holes=holes)
    tensor.shape, tensor.declaration, tensor.original = (*tensor.shape[:-1], width), None, False
