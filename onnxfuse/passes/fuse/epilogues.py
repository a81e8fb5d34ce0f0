"""Give each fused conv or Gemm the elementwise chain that follows it."""

import functools

import numpy as np

from onnxfuse.analysis.chains import Affine, Chain, epilogue, match_chain
from onnxfuse.analysis.numerics import in_range, peaks, scale_filters
from onnxfuse.ir.graph import Array, Constant, Graph, Node, Variable
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input
from onnxfuse.report import Leftover


def fuse_epilogues(graph: Graph) -> None:
    depth: dict[Node | None, int] = {None: 0}
    for node in graph.nodes:
        depth[node] = 1 + max((depth[tensor.producer] for tensor in node.inputs), default=0)
    anchors = [node for node in graph.nodes if node.kind in schema.WEIGHTED_OPS]
    claimed: set[Node] = set()
    chains: dict[Node, Chain] = {}
    # Where two convs meet at an Add, the one at the end of the longer path takes it.
    for node in reversed(sorted(anchors, key=depth.__getitem__)):  # noqa: C413
        chains[node] = _match(node, claimed, graph.context.target_type)
        claimed.update(chains[node].nodes)
    for node in anchors:
        blocked = chains[node].blocked
        if blocked is not None and blocked[0] not in claimed:
            graph.context.report.shortened_chains.append(Leftover(node.name, blocked[1].reason))
    for node in anchors:
        _rewrite(graph, node, chains[node])
    graph.tidy()


def _match(node: Node, claimed: set[Node], target_type: int) -> Chain:
    weight, bias = node.inputs[Input.W], node.constant(Input.B)
    assert isinstance(weight, Constant)
    filters = weight.shape[0]
    start = Affine(np.ones(filters), np.zeros(filters) if bias is None else bias.astype(np.float64))
    filter_peaks = functools.cache(lambda: peaks(weight.array))

    def fits(dtype: int, scale: Array) -> bool:
        """A scale that takes the weights out of range is applied to the result instead."""
        with np.errstate(all="ignore"):
            return bool((scale == 1).all()) or in_range(filter_peaks() * scale, dtype)

    def match(dtype: int) -> Chain:
        can_scale = functools.partial(fits, dtype)
        empty, is_conv = Chain(node.outputs[0], start), node.op in schema.CONV_OPS
        return match_chain(empty, claimed, can_scale=can_scale, takes_snake=is_conv)

    chain = match(weight.dtype)
    # A tiny scale on a residual branch, such as ConvNeXt's, is no reason to keep the conv wide.
    is_branch = chain.residual is not None and chain.residual.op == "Add"
    shrinks = is_branch and np.abs(chain.before.scale).max() < 1
    if shrinks and target_type and not fits(target_type, chain.before.scale):
        return match(target_type)
    return chain


def _rewrite(graph: Graph, node: Node, chain: Chain) -> None:
    x, weight = node.inputs[:2]
    assert isinstance(weight, Constant)
    assert isinstance(chain.output, Variable)
    if chain.before.scales:
        scaled = scale_filters(graph, f"{node.name}_weight", weight, chain.before.scale)
        if weight.sole_reader and weight.source is None:
            weight.release()
        weight = scaled
    inputs, attrs = epilogue(graph, chain)
    fused = graph.add(
        node.op, [x, weight, *inputs], [chain.output], node.attrs | attrs, [node, *chain.nodes]
    )
    fused.pattern += chain.pattern
    chain.output.in_region = True
