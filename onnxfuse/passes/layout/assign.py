"""Replace convs by their channels-last form, and carry that layout as far as it pays.

One sweep in graph order. A conv or a norm starts a region. Each later node that reads a permuted
tensor either has a rule that lets it do so, or gets the original tensor back through a Transpose.
"""

from onnxfuse.analysis.convs import FUSED_OP, QUANTIZED_CONVS
from onnxfuse.analysis.views import Layout
from onnxfuse.ir.graph import Graph, Node, Tensor
from onnxfuse.passes.layout.fences import breaks_if_permuted, fence, pending_orders
from onnxfuse.passes.layout.norms import GATHERED_NORM
from onnxfuse.passes.layout.rules import RULES, SINKS
from onnxfuse.passes.layout.sums import steady_sums
from onnxfuse.report import Leftover


def assign_layout(graph: Graph) -> None:
    layout = Layout(graph, _wanted(graph))
    has_convs = any(node.kind in FUSED_OP for node in graph.nodes)
    for node in list(graph.nodes):
        is_conv = not node.domain and node.op in (*FUSED_OP, *QUANTIZED_CONVS)
        is_start = is_conv or node.kind in ("Transpose", GATHERED_NORM)
        # Ours interpolates faster in the model's own layout too.
        is_start |= has_convs and node.kind == "Resize" and node.attrs.get("mode") == "linear"
        if is_start or any(t in layout.views for t in node.inputs):
            _visit(layout, node, is_conv)
    for tensor in graph.outputs:
        layout.restore(tensor, f"{tensor.name!r} is a graph output")
    for tensor in graph.outputs:
        if tensor.producer is not None and tensor.producer.kind == "Identity":
            graph.bypass(tensor.producer, tensor.producer.inputs[0])
    graph.tidy()
    pending = pending_orders(graph, RULES)
    for node in list(graph.nodes):
        if node.input(0) in pending and breaks_if_permuted(node):
            fence(graph, node)
    steady_sums(graph, pending)
    graph.tidy()


def _visit(layout: Layout, node: Node, is_conv: bool) -> None:
    rule = RULES.get(node.op if is_conv else node.kind)
    permuted = [tensor for tensor in node.inputs if tensor in layout.views]
    if rule is None:
        reason = "it is quantized" if is_conv else "it has no channels-last form"
    elif not is_conv and any(t.name and t.shape is None for t in node.outputs):
        reason = "the rank of its result is unknown"
    elif (refusal := rule(layout, node)) is not None:
        reason = refusal.reason
    else:
        return
    if is_conv:
        layout.graph.context.report.unfused_convs.append(Leftover(node.label, reason))
    for tensor in permuted:
        layout.restore(tensor, f"{node.op} {node.label!r} ends the region: {reason}")


def _wanted(graph: Graph) -> set[Tensor]:
    wanted: set[Tensor] = set()
    for node in reversed(graph.nodes):
        if node.kind in SINKS:
            wanted.add(node.inputs[0])
        elif node.kind in RULES and node.op != "Shape" and not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs)
    return wanted
