"""Turn each channel shuffle into a ChannelGather, or fold it into the weights that read it.

In channels-last order a shuffle transposes a tiny matrix at every pixel, which ONNX Runtime's
Transpose does slowly on the GPU.
"""

import math

import numpy as np

from onnxfuse.ir.graph import FLOAT_TYPES, Constant, Graph, Node, Tensor
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input

# Bounds the index table, which has an entry for each channel.
_MAX_CHANNELS = 1 << 16


def gather_shuffles(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.kind != "Transpose":
            continue
        split, merge = node.inputs[0].producer, node.outputs[0].sole_reader
        if split is None or merge is None or {split.kind, merge.kind} != {"Reshape"}:
            continue
        x, y = split.inputs[0], merge.outputs[0]
        if merge.inputs[0] is not node.outputs[0] or not x.shape or x.shape != y.shape:
            continue
        channels = x.shape[-1]
        if not isinstance(channels, int) or not (order := _channel_order(node, channels)):
            continue
        if not y.is_output and all(_can_absorb(reader, y) for reader in y.readers):
            for reader in list(y.readers):
                _absorb(graph, reader, x, order)
        elif x.dtype in FLOAT_TYPES and 2 <= len(x.shape) <= 5:
            indices = graph.constant(f"{y.name}_channels", np.array(order, np.int32))
            graph.add(schema.CHANNEL_GATHER, [x, indices], [y], {}, [node, merge])
        else:
            indices = graph.ints(f"{y.name}_channels", order)
            graph.add("Gather", [x, indices], [y], {"axis": len(x.shape) - 1}, [node, merge])
    graph.tidy()


def _can_absorb(reader: Node, shuffled: Tensor) -> bool:
    """Whether the reader sums over all the channels, and only its constants know their order."""
    return (
        reader.kind in schema.WEIGHTED_OPS
        and reader.attrs.get("group", 1) == 1
        and "input_layout" not in reader.attrs
        and reader.input(Input.INPUT_GATE) is None
        and shuffled not in reader.inputs[Input.W :]
    )


def _absorb(graph: Graph, reader: Node, x: Tensor, order: list[int]) -> None:
    """Column i met channel order[i] of x, so it moves there."""
    columns = np.argsort(order)
    reader.inputs[Input.X] = x
    for index in (Input.W, *schema.INPUT_VECTORS):
        if isinstance(constant := reader.input(index), Constant):
            values = constant.array.take(columns, axis=-1)
            reader.inputs[index] = graph.constant(
                f"{constant.name}_shuffled", values, constant.dtype
            )


def _channel_order(transpose: Node, channels: int) -> list[int] | None:
    """Where each channel comes from, if the Transpose moves elements only within their pixel."""
    shape, perm = transpose.inputs[0].shape, transpose.attrs.get("perm")
    if shape is None or perm is None or channels > _MAX_CHANNELS:
        return None
    moved = [axis for axis in perm if shape[axis] != 1]
    while moved and moved[0] == min(moved):
        del moved[0]
    axes = sorted(moved)
    sizes = [size for axis in axes if isinstance(size := shape[axis], int) and size > 0]
    if len(sizes) != len(axes) or channels == 0 or channels % math.prod(sizes):
        return None
    table = np.arange(channels).reshape(-1, *sizes)
    return [int(i) for i in table.transpose(0, *(1 + axes.index(axis) for axis in moved)).flat]
