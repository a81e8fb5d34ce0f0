"""Turn each elementwise chain that is left inside a region into one Pointwise node."""

from onnxfuse.analysis.chains import Chain, epilogue, match_chain, vector
from onnxfuse.ir.graph import FLOAT_TYPES, Graph, Node, Tensor, Variable
from onnxfuse.ops import schema


def fuse_pointwise(graph: Graph) -> None:
    claimed: set[Node] = set()
    matches: list[tuple[Tensor, Chain]] = []
    for node in graph.nodes:
        if node in claimed or not any(t.in_region for t in node.inputs):
            continue
        for x in filter(_is_eligible, node.inputs[:2]):
            chain = match_chain(Chain(x), claimed, head=node)
            if chain.nodes:
                claimed.update(chain.nodes)
                matches.append((x, chain))
                break
    for x, chain in matches:
        assert isinstance(chain.output, Variable)
        scale = vector(graph, chain, "weight", chain.before.scale, neutral=1)
        inputs, attrs = epilogue(graph, chain)
        node = graph.add(schema.POINTWISE, [x, scale, *inputs], [chain.output], attrs, chain.nodes)
        node.pattern = chain.pattern
    graph.tidy()


def _is_eligible(x: Tensor) -> bool:
    return x.in_region and x.dtype in FLOAT_TYPES and 2 <= len(x.shape or ()) <= 5
