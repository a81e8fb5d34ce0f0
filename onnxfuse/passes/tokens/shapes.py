"""Read each open size once, so that no Shape keeps a tensor that could otherwise be fused away."""

from onnxfuse.analysis.hybrids import has_tokens
from onnxfuse.ir.graph import Graph
from onnxfuse.ir.size_sources import SizeSources


def reroute_shapes(graph: Graph) -> None:
    if not has_tokens(graph) or graph.context.has_disputed_sizes:
        return
    sizes = SizeSources(graph)
    for node in list(graph.nodes):
        sizes.see(node)
        if node.kind != "Shape" or (y := node.outputs[0]).is_output:
            continue
        x = node.inputs[0]
        shape = (x.shape or ())[node.attrs.get("start", 0) : node.attrs.get("end")]
        if shape and x.producer is not None and sizes.knows(shape) and not sizes.is_source(x):
            graph.redirect(y, sizes.vector(shape, y.name))
    graph.tidy()
