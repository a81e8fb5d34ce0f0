"""Tell a network that mixes convolutions with transformer layers from one of either kind alone."""

from onnxfuse.ir.graph import Graph
from onnxfuse.ops import schema

_TOKEN_OPS = ("MatMul", schema.FUSED_GEMM, schema.FUSED_ATTENTION)


def has_tokens(graph: Graph) -> bool:
    """Whether the graph has convs of ours, and also products of sequences."""
    return any(node.kind in schema.CONV_OPS for node in graph.nodes) and any(
        node.kind in _TOKEN_OPS and len(node.inputs[0].shape or ()) > 2 for node in graph.nodes
    )
