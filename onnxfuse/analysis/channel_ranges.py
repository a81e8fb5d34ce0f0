"""Which nodes can read and write a range of a wider tensor's channels, and how they are told to."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate

from onnxfuse.analysis.numerics import numpy_type
from onnxfuse.ir.graph import Graph, Node, Tensor, Variable
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input

VECTOR_BYTES = 16
_MAX_SEARCHED_NODES = 256
# Ops with no weights to show how wide their range is.
_UNWEIGHTED = (
    *(schema.POINTWISE, schema.POOL, schema.CHANNEL_INSERT, schema.NORM_STATISTICS),
    *(schema.REQUANTIZE, schema.SPATIAL_RESIZE),
)
_READERS = (*schema.CONV_OPS, schema.MOBILE_CONV, schema.QUANTIZED_CONV, *_UNWEIGHTED)
_WRITERS = (
    *schema.CONV_OPS,
    schema.POINTWISE,
    schema.POOL,
    schema.SPATIAL_RESIZE,
    *schema.BYTE_OPS,
)
_WHOLE_OUTPUT = {"output_start", "pool_kernel_shape", "output_layout", "output_float", "layout"}
_START_OF = {Input.X: "input_start", Input.Z: "residual_start"}
# ONNX Runtime may cut these ops off from an input, as when the caller fixes a size. The same goes
# for an unknown op, whose kind is empty, and for one with subgraphs.
_UNORDERED = ("Shape", "Size", "CastLike", "EyeLike", "")


def is_aligned(channels: int, dtype: int) -> bool:
    return channels * numpy_type(dtype).itemsize % VECTOR_BYTES == 0


def width(tensor: Tensor) -> int:
    """The tensor's channels if they are a known, whole number of vectors, or else 0."""
    channels = tensor.shape[-1] if tensor.shape else None
    return channels if isinstance(channels, int) and is_aligned(channels, tensor.dtype) else 0


def _result_width(node: Node) -> int:
    """The channels that a node computes, of however many its output has."""
    if node.kind in _UNWEIGHTED:
        return int(node.attrs.get("input_channels", width(node.inputs[Input.X])))
    return int((node.inputs[Input.W].shape or (0,))[0])


def _stored_width(node: Node) -> int:
    kept: int = node.attrs.get("kept_filters", _result_width(node))
    return kept // math.prod(map(int, node.attrs.get("shuffle", ())))


def can_read_range(node: Node, tensor: Tensor) -> bool:
    if node.kind not in _READERS or "layout" in node.attrs:
        return False
    places = {index for index, given in enumerate(node.inputs) if given is tensor}
    if node.kind == schema.NORM_STATISTICS:
        return places == {Input.X}
    typed = node.inputs[Input.W] if node.kind in schema.CONV_OPS else node.outputs[0]
    if tensor.dtype != typed.dtype and node.kind not in schema.BYTE_OPS:
        return False
    if Input.X in places and "input_layout" in node.attrs:
        return False
    is_whole = "residual_start" in node.attrs or _result_width(node) == width(tensor)
    return places <= _START_OF.keys() and (Input.Z not in places or is_whole)


def read_range(tensor: Tensor, whole: Tensor, start: int) -> None:
    """Make the readers of `tensor`, other than Concats, read `whole` from channel `start`."""
    for node in dict.fromkeys(tensor.readers):
        for index, name in _START_OF.items():
            if node.kind in _READERS and node.input(index) is tensor:
                if index == Input.X and node.kind in _UNWEIGHTED:
                    node.attrs.setdefault("input_channels", width(tensor))
                node.inputs[index] = whole
                node.attrs[name] = node.attrs.get(name, 0) + start


def may_be_range(tensor: Tensor, concats: set[Node] | None) -> bool:
    """Whether only readers of ranges and `concats` (any Concat, for None) read the tensor."""
    return not tensor.is_output and all(
        can_read_range(node, tensor)
        or (node.kind == schema.CHANNEL_CONCAT and (concats is None or node in concats))
        for node in tensor.readers
    )


def can_write_range(part: Tensor, concats: set[Node] | None) -> bool:
    node = part.producer
    return (
        node is not None
        and node.kind in _WRITERS
        and not node.attrs.keys() & _WHOLE_OUTPUT
        and (node.kind not in schema.BYTE_OPS or "output_grid" in node.attrs)
        and _stored_width(node) == width(part)
        and may_be_range(part, concats)
    )


def updates_in_place(node: Node, tensor: Tensor, start: int) -> bool:
    """Whether a node that writes `tensor` from `start` on reads only the element it replaces."""
    return (
        node.kind == schema.POINTWISE
        and can_read_range(node, tensor)
        and all(
            node.attrs.get(name, 0) == start
            for index, name in _START_OF.items()
            if node.input(index) is tensor
        )
    )


def ancestors(node: Node) -> set[Node]:
    """The nearest of the nodes that must run before this one."""
    found, seen = [node], {node}
    for current in found:  # The list grows as it is read.
        if current.kind in _UNORDERED or current.graphs:
            continue
        for tensor in current.inputs:
            if tensor.producer and tensor.producer not in seen and len(found) < _MAX_SEARCHED_NODES:
                seen.add(tensor.producer)
                found.append(tensor.producer)
    return seen - {node}


def add_slices(
    graph: Graph, whole: Tensor, parts: Sequence[Variable], widths: Iterable[int], start: int = 0
) -> None:
    """Make the parts of adjacent ranges of the whole's channels."""
    cuts = list(accumulate(widths, initial=start))
    graph.add(schema.CHANNEL_SPLIT, [whole], parts, {"starts": cuts[:-1], "ends": cuts[1:]})
