"""Compute attention's position biases, which models make from their weights on every run.

They come from a table or a small perceptron, and are often too large for `normalize` to fold.
"""

from onnxfuse.ir.graph import Constant, Graph, Node, Tensor
from onnxfuse.ir.size_sources import RESHAPES
from onnxfuse.passes.prepare.fold_constants import FOLDABLE, Folder

_OPS = FOLDABLE | {"Erf", "Gemm", "Log", "MatMul"}


def fold_biases(graph: Graph) -> None:
    if not any(node.kind in ("Conv", "ConvTranspose") for node in graph.nodes):
        return
    fixed: set[Tensor] = set()
    for node in graph.nodes:
        if node.kind in _OPS and all(
            isinstance(t, Constant) or t in fixed or not t.name for t in node.inputs
        ):
            fixed.update(node.outputs)
    # The scores, back to their product, and all that their constant terms are made of.
    needed: set[Tensor] = set()
    for node in reversed(graph.nodes):
        if node.kind == "Softmax" or (
            not needed.isdisjoint(node.outputs) and _leads_on(node, fixed)
        ):
            needed.update(node.inputs)
    nodes = [
        node
        for node in graph.nodes
        if not (fixed.isdisjoint(node.outputs) or needed.isdisjoint(node.outputs))
    ]
    folder = Folder(graph, set(nodes), _OPS)
    for node in (node for node in nodes if not any(y.is_output for y in node.outputs)):
        for output, constant in zip(list(node.outputs), folder.fold(node), strict=False):
            graph.redirect(output, graph.own(constant))
    graph.tidy()


def _leads_on(node: Node, fixed: set[Tensor]) -> bool:
    return node.kind in ("Add", "Cast", *RESHAPES) or node.outputs[0] in fixed
