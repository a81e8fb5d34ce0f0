"""Move each Shape off a tensor that fusion would otherwise never store.

A model with open sizes reads a conv's shape to resize another tensor to it, or to make noise for
it. The same sizes follow from the conv's input.
"""

from onnxfuse.analysis.features import weight_shape
from onnxfuse.analysis.op_kinds import ELEMENTWISE
from onnxfuse.analysis.pixels.shuffles import PIXEL_SHUFFLE
from onnxfuse.ir.graph import Graph, Node, Tensor
from onnxfuse.ir.reshaping import add_scaled_shape, add_shape, is_disputed
from onnxfuse.ops import schema

_SAME_SHAPE = ELEMENTWISE | {schema.POINTWISE}
_JOINS_A_CONV = _SAME_SHAPE | {"Transpose", PIXEL_SHUFFLE}
_MAX_STEPS = 16


def hoist_shapes(graph: Graph) -> None:
    hoisted: dict[Node, Tensor] = {}
    for node in list(graph.nodes):
        if node.kind != "Shape" or node.attrs or node.outputs[0].is_output:
            continue
        x = node.inputs[0]
        if is_disputed(graph, x.shape or ()):
            continue
        source, kinds = _same_shape_source(x), {reader.kind for reader in x.readers}
        conv = source.producer
        if conv is not None and conv.kind in schema.CONV_OPS and kinds & _JOINS_A_CONV:
            if conv not in hoisted:
                hoisted[conv] = _result_shape(graph, conv)
            graph.redirect(node.outputs[0], hoisted[conv])
    graph.tidy()


def hoist_shapes_past_prologues(graph: Graph) -> None:
    """A conv takes the Pointwise node before it only if nothing else reads that one's result."""
    for node in graph.nodes:
        before = node.inputs[0].producer if node.kind == "Shape" else None
        if before is not None and before.kind == schema.POINTWISE:
            x = before.inputs[0]
            if x.shape == before.outputs[0].shape and not is_disputed(graph, x.shape or ()):
                node.inputs[0] = x
    graph.tidy()


def _same_shape_source(x: Tensor) -> Tensor:
    """Where the elementwise ops that make x start, at a conv if there is a choice."""
    for _ in range(_MAX_STEPS):
        node = x.producer
        if node is None or node.kind not in _SAME_SHAPE:
            break
        alike = [t for t in node.inputs if t.producer is not None and t.shape == x.shape]
        if not alike:
            break
        x = max(alike, key=lambda t: t.producer is not None and t.producer.kind in schema.CONV_OPS)
    return x


def _result_shape(graph: Graph, conv: Node) -> Tensor:
    """Each spatial size is (size * factor + addend) // divisor."""
    filters, *kernel, _ = weight_shape(conv)
    attrs, rows = conv.attrs, []
    for axis, (taps, stride) in enumerate(zip(kernel, attrs["strides"], strict=True)):
        extent = (taps - 1) * attrs["dilations"][axis] + 1
        padding = sum(attrs["pads"][axis :: len(kernel)]) if "pads" in attrs else extent - 1
        if conv.op == schema.FUSED_CONV:
            rows.append((1, padding - extent + stride, stride))
        else:
            rows.append((stride, extent - stride - padding + attrs["output_padding"][axis], 1))
    x, axes = conv.inputs[0], ()
    if (entry := x.producer) and entry.kind == "Transpose" and "perm" in entry.attrs:
        x, axes = entry.inputs[0], entry.attrs["perm"]  # The conv may come to read that itself.
    return add_scaled_shape(graph, add_shape(graph, x), [(1, 0, 1), *rows, (0, filters, 1)], axes)
