"""Turn each elementwise chain that is left inside a region into one Pointwise node."""

from onnxfuse.analysis.chains import Chain, epilogue, match_chain, vector
from onnxfuse.ir.graph import FLOAT_TYPES, Graph, Node, Tensor, Variable
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input


def fuse_pointwise(graph: Graph) -> None:
    claimed: set[Node] = set()
    matches: list[tuple[Tensor, Chain]] = []
    norms: dict[Tensor, Node] = {}
    # A norm has the first pick, since its own pass over the tensor is needed anyway.
    for node in graph.nodes:
        if node.kind == schema.POINTWISE and node.input(Input.INPUT_NORM) is not None:
            chain = match_chain(Chain(node.outputs[0]), claimed)
            if chain.nodes:
                claimed.update(chain.nodes)
                matches.append((node.outputs[0], chain))
                norms[node.outputs[0]] = node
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
        if x in norms:
            _take_norm(graph, node, norms[x])
    graph.tidy()


def _take_norm(graph: Graph, node: Node, norm: Node) -> None:
    for index in (Input.X, Input.INPUT_NORM):
        node.set_input(index, norm.inputs[index])
    node.name, node.pattern = norm.name, (*norm.pattern, *node.pattern)
    node.keep_fp32 |= norm.keep_fp32
    graph.remove(norm)


def _is_eligible(x: Tensor) -> bool:
    return x.in_region and x.dtype in FLOAT_TYPES and 2 <= len(x.shape or ()) <= 5
