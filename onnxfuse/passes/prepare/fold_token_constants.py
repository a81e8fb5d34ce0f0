"""Fold the constants of a hybrid's transformer layers that are too large for `normalize`.

These are weights that the exporter left to be transposed, and attention's position biases, which
come from a table or a small perceptron.
"""

from onnxfuse.ir.graph import Constant, Graph, Node, Tensor
from onnxfuse.ir.size_sources import RESHAPES
from onnxfuse.passes.prepare.fold_constants import FOLDABLE, Folder

_OPS = FOLDABLE | {"Erf", "Gemm", "Log", "MatMul"}


def fold_token_constants(graph: Graph) -> None:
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
        elif node.kind == "MatMul" and len(node.inputs[0].shape or ()) > 2:
            needed.update(fixed.intersection(node.inputs[1:]))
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
