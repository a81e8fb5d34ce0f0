"""Copy less where channels are joined and split again, and copy with our kernel."""

import math

from onnxfuse.ir.graph import FLOAT_TYPES, Graph, Node, Tensor
from onnxfuse.ir.reshaping import add_reshape, can_reshape, is_disputed, solves_for_a_size
from onnxfuse.ops import schema

# Concat, Reshape and ChannelConcat in a detection head.
_MAX_DEPTH = 3


def simplify_joins(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.kind == schema.CHANNEL_SPLIT:
            _undo_join(graph, node)
        elif node.kind == schema.CHANNEL_CONCAT:
            _undo_split(graph, node)
    graph.tidy()
    for node in list(graph.nodes):
        if node.kind == "Concat":
            _join_as_rows(graph, node)
    graph.tidy()


def _undo_split(graph: Graph, concat: Node) -> None:
    """Read a tensor itself where a concat lists all its slices in order, as YOLO's C2f does."""
    inputs: list[Tensor] = []
    first, whole, reached = 0, None, 0
    for part in concat.inputs:
        source, start, end = _as_slice(part)
        if start == 0:
            first, whole = len(inputs), source
        elif source is not whole or start != reached:
            whole = None
        inputs.append(part)
        reached = end
        if whole is not None and whole.shape and whole.shape[-1] == end:
            inputs[first:], whole = [whole], None
    concat.inputs = inputs
    if len(inputs) == 1:
        graph.bypass(concat, inputs[0])


def _as_slice(tensor: Tensor) -> tuple[Tensor | None, int, int]:
    split = tensor.producer
    if split is None or split.kind != schema.CHANNEL_SPLIT:
        return None, -1, -1
    index = split.outputs.index(tensor)
    return split.inputs[0], split.attrs["starts"][index], split.attrs["ends"][index]


def _undo_join(graph: Graph, split: Node) -> None:
    """Take each slice from the tensor that was joined to make it, if every slice has one."""
    x = split.inputs[0]
    ranges = list(zip(split.attrs["starts"], split.attrs["ends"], strict=True))
    if any(t.is_output for t in split.outputs) or not all(_has_part(graph, x, r) for r in ranges):
        return
    outputs, keep_fp32 = list(split.outputs), split.keep_fp32
    parts = [_part(graph, x, channels, keep_fp32) for channels in ranges]
    graph.remove(split)
    for output, part in zip(outputs, parts, strict=True):
        graph.redirect(output, part)


def _joined(concat: Node, channels: tuple[int, int]) -> Tensor | None:
    start = 0
    for part in concat.inputs:
        if not part.shape or not isinstance(width := part.shape[-1], int):
            return None
        if (start, start + width) == channels:
            return part
        start += width
    return None


def _has_part(graph: Graph, x: Tensor, channels: tuple[int, int], depth: int = _MAX_DEPTH) -> bool:
    node = x.producer
    if node is None or not depth or x.sole_reader is None or not x.shape:
        return False
    if node.kind == schema.CHANNEL_CONCAT:
        return _joined(node, channels) is not None
    if node.kind == "Concat" and node.attrs["axis"] % len(x.shape) != len(x.shape) - 1:
        return all(_has_part(graph, tensor, channels, depth - 1) for tensor in node.inputs)
    if node.kind == "Reshape" and (source := node.inputs[0].shape) and source[-1] == x.shape[-1]:
        is_possible = can_reshape(graph, source, x.shape, solves_for_a_size(node))
        return is_possible and _has_part(graph, node.inputs[0], channels, depth - 1)
    return False


def _part(graph: Graph, x: Tensor, channels: tuple[int, int], keep_fp32: bool) -> Tensor:
    node = x.producer
    assert node is not None
    assert x.shape is not None
    if node.kind == schema.CHANNEL_CONCAT:
        joined = _joined(node, channels)
        assert joined is not None
        return joined
    shape = (*x.shape[:-1], channels[1] - channels[0])
    result = graph.variable(f"{x.name}_part", x.dtype, shape)
    result.in_region = True
    if node.kind == "Concat":
        parts = [_part(graph, tensor, channels, keep_fp32) for tensor in node.inputs]
        added = [graph.add("Concat", parts, [result], node.attrs)]
    else:
        source = _part(graph, node.inputs[0], channels, keep_fp32)
        added = add_reshape(graph, source, result, solves=solves_for_a_size(node))
    for new in added:
        new.keep_fp32 = keep_fp32 or node.keep_fp32
    return result


def _join_as_rows(graph: Graph, concat: Node) -> None:
    """Flatten the axes from the joined one on, so that ChannelConcat does the copy.

    The CUDA provider uploads tables from the host for each Concat of unequal parts.
    """
    y = concat.outputs[0]
    if (
        y.dtype not in FLOAT_TYPES
        or not y.shape
        or is_disputed(graph, y.shape)
        or not any(t.is_near_region for t in concat.inputs)
    ):
        return
    axis = concat.attrs["axis"] % len(y.shape)
    tails = [
        [size for size in (tensor.shape or ())[axis:] if isinstance(size, int) and size > 0]
        for tensor in (*concat.inputs, y)
    ]
    if not 1 <= axis <= 4 or {len(tail) for tail in tails} != {len(y.shape) - axis}:
        return
    if all(tail == tails[0] for tail in tails[:-1]):
        return
    filler = [1] * (axis == 1)  # Our ops take at least one spatial axis.
    rows = [
        graph.variable(f"{t.name}_rows", y.dtype, (*y.shape[:axis], *filler, math.prod(tail)))
        for t, tail in zip((*concat.inputs, y), tails, strict=True)
    ]
    moves = [
        graph.reshape(tensor, [*[0] * axis, *filler, math.prod(tail)], row)
        for tensor, tail, row in zip(concat.inputs, tails, rows, strict=False)
    ]
    joined = graph.add(schema.CHANNEL_CONCAT, rows[:-1], rows[-1:], replaces=[concat])
    moves.append(graph.reshape(rows[-1], [*[0] * axis, *tails[-1]], y))
    for move in moves:
        move.keep_fp32 = joined.keep_fp32
