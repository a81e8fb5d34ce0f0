"""Keep ONNX Runtime's rewrites from carrying channels-last past the end of a region.

They move a Transpose down through most ops, to where it is cheaper or meets another.
"""

from collections.abc import Container

from onnxfuse.analysis.views import Order, inverse
from onnxfuse.ir.graph import Graph, Node, Tensor, Variable
from onnxfuse.ir.reshaping import add_shape, constant_target


def pending_orders(graph: Graph, movable: Container[str]) -> dict[Tensor, Order]:
    """The order that the rewrites may give each tensor past a region, through `movable` ops."""
    pending: dict[Tensor, Order] = {}
    for node in graph.nodes:
        if node.kind == "Transpose":
            x, perm = node.inputs[0], node.attrs.get("perm")
            if perm and (x.in_region or x in pending):
                order = pending.get(x, range(len(perm)))
                pending[node.outputs[0]] = tuple(inverse(perm)[axis] for axis in order)
        elif node.kind in movable:
            for order in [pending[tensor] for tensor in node.inputs if tensor in pending][:1]:
                pending |= {y: order for y in node.outputs if len(y.shape or ()) == len(order)}
    return pending


def breaks_if_permuted(node: Node) -> bool:
    """Whether the rewrites would move a Transpose past the node wrongly."""
    if node.kind != "Resize":
        return False
    # They take each operand to have an entry for every axis. A channels-last cubic cannot shrink.
    is_empty = any(isinstance(t, Variable) and t.shape == (0,) for t in node.inputs[1:])
    return is_empty or "axes" in node.attrs or node.attrs.get("mode") == "cubic"


def fence(graph: Graph, node: Node) -> None:
    """Flatten the node's first input and shape it again. No Transpose moves past that.

    Neither step copies the tensor.
    """
    x = node.inputs[0]
    assert x.shape
    flat_shape = (x.shape[0], graph.context.symbol())
    target = constant_target(flat_shape, x.shape)
    if target is None and graph.context.has_disputed_sizes:
        return
    flat = graph.variable(f"{x.name}_flat", x.dtype, flat_shape)
    node.inputs[0] = result = graph.variable(f"{x.name}_fenced", x.dtype, x.shape)
    if target is None:
        attrs = {"allowzero": 1} if graph.version >= 14 else {}
        back = graph.add("Reshape", [flat, add_shape(graph, x)], [result], attrs)
    else:
        back = graph.reshape(flat, target, result)
    back.keep_fp32 = graph.add("Flatten", [x], [flat]).keep_fp32 = node.keep_fp32
