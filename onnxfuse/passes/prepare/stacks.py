"""Add tensors that are stacked on a new axis only to be summed over it, as in a BiFPN."""

from onnxfuse.analysis.views import is_feature_map
from onnxfuse.ir.graph import Graph, Node, Tensor

MAX_TERMS = 8


def add_stacks(graph: Graph) -> None:
    for node in list(graph.nodes):
        axis = summed_axis(node)
        if axis is None or node.inputs[0].sole_reader is None:
            continue
        if parts := stacked(node.inputs[0], axis):
            op = "Add" if len(parts) == 2 else "Sum"
            graph.add(op, parts, node.outputs, replaces=[node])
    graph.tidy()


def summed_axis(node: Node) -> int | None:
    """The one axis that a ReduceSum drops."""
    if node.kind != "ReduceSum" or node.attrs.get("keepdims", 1):
        return None
    return _only_axis(node, len(node.inputs[0].shape or ()))


def stacked(stack: Tensor, axis: int) -> tuple[Tensor, ...]:
    """The feature maps that lie along this axis of the tensor, if it was made of a few."""
    concat, rank = stack.producer, len(stack.shape or ())
    if concat is None or concat.kind != "Concat" or concat.attrs["axis"] not in (axis, axis - rank):
        return ()
    lifts = (part.producer for part in concat.inputs)
    parts = tuple(
        lift.inputs[0]
        for lift in lifts
        if lift is not None and lift.kind == "Unsqueeze" and _only_axis(lift, rank) == axis
    )
    is_whole = 2 <= len(parts) == len(concat.inputs) <= MAX_TERMS
    return parts if is_whole and all(map(is_feature_map, parts)) else ()


def _only_axis(node: Node, rank: int) -> int | None:
    axes = node.ints("axes", 1) or ()
    return axes[0] % rank if len(axes) == 1 and -rank <= axes[0] < rank else None
