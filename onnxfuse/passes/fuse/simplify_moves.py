"""Make the data movement that is left as cheap as it can be."""

from onnxfuse.ir.graph import Graph, Node, Tensor
from onnxfuse.ir.reshaping import add_reshape, can_reshape
from onnxfuse.ops import schema


def simplify_moves(graph: Graph) -> None:
    splits: dict[Tensor, list[Node]] = {}
    for node in list(graph.nodes):
        if node.kind == "Transpose" and (node.source is None or node.inputs[0].in_region):
            _reshape_if_free(node, graph)
        elif node.kind == schema.CHANNEL_SPLIT:
            splits.setdefault(node.inputs[0], []).append(node)
    for x, siblings in splits.items():
        _merge_splits(graph, x, siblings)
    graph.tidy()


def _reshape_if_free(node: Node, graph: Graph) -> None:
    """A Transpose that moves only axes of size 1 leaves memory as it is."""
    x, y = node.inputs[0], node.outputs[0]
    if x.shape is None or "perm" not in node.attrs:
        return
    moved = [axis for axis in node.attrs["perm"] if x.shape[axis] != 1]
    if moved == sorted(moved) and y.shape and can_reshape(graph, x.shape, y.shape):
        graph.remove(node)
        add_reshape(graph, x, y)


def _merge_splits(graph: Graph, x: Tensor, siblings: list[Node]) -> None:
    """Read a tensor once for all its slices, and write none that nothing reads."""
    parts = [
        (start, end, output)
        for node in siblings
        for start, end, output in zip(
            node.attrs["starts"], node.attrs["ends"], node.outputs, strict=True
        )
        if output.readers or output.is_output
    ]
    starts, ends, outputs = zip(*parts, strict=True)
    attrs = {"starts": list(starts), "ends": list(ends)}
    graph.add(schema.CHANNEL_SPLIT, [x], outputs, attrs, siblings)
