"""Join two or three convolutions, each of which reads the one before it, in a ConvChain.

chain_kernels.py says which of them a kernel may run as one. The library decides for each input
size, and otherwise runs the links as the nodes that they were.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from onnxfuse.analysis.features import features
from onnxfuse.ir.graph import Graph, Node, Tensor, Variable
from onnxfuse.ops import links, schema
from onnxfuse.ops.schema import Input
from onnxfuse.passes.conditions import types_are_final
from onnxfuse.passes.phase import needs
from onnxfuse.passes.target import chain_kernels
from onnxfuse.passes.target.chain_kernels import passed_on, read_channels, written_channels

Chain = tuple[Node, ...]

# Bounds the work for a result with many readers.
_MOST_FOLLOWERS = 4
_LINK_FEATURES = {
    *("X", "input_gate", *schema.LINK_INPUTS, *schema.LINK_ATTRIBUTES, *schema.PROLOGUE),
    *(*schema.GATE_INPUTS, *schema.GATE_ATTRIBUTES),
}


@needs(types_are_final)
def form_chains(graph: Graph) -> None:
    position = {node: index for index, node in enumerate(graph.nodes)}
    # A joined node may depend on nodes that lie after its first link. Chains that overlap in this
    # order lie between `floor` and `reach`, and no node before that depends on one of them.
    floor = reach = -1
    for chain in _choose(graph, position):
        if position[chain[0]] > reach:
            floor = position[chain[0]]
        if not _waits_for_itself(chain, position, floor):
            reach = max(reach, position[chain[-1]])
            position[_join(graph, chain)] = position[chain[-1]]
    graph.tidy()


def _choose(graph: Graph, position: dict[Node, int]) -> list[Chain]:
    """The chains, with no link in common, that keep the most on the chip.

    Each node has one X, so the candidates form trees, which are solved from the leaves up.
    """
    followers = {node: _followers(node) for node in graph.nodes if _may_be_link(node)}
    best: dict[Node, tuple[int, Chain]] = {}

    def branches(chain: Chain) -> list[Node]:
        return [after for link in chain for after in followers[link] if after not in chain]

    def worth(chain: Chain) -> int:
        return _channels_saved(chain) + sum(best[after][0] for after in branches(chain))

    for node in reversed(followers):
        pairs = [(node, second) for second in followers[node]]
        triples = [(*pair, third) for pair in pairs for third in followers[pair[1]]]
        valid = (chain for chain in (*triples, *pairs) if _is_valid(chain, position))
        chain = max([(node,), *valid], key=worth)
        best[node] = worth(chain), chain
    taken: set[Node] = set()
    chosen = []
    for node in followers:
        if node not in taken:
            taken.update(chain := best[node][1])
            chosen += [chain] * (len(chain) > 1)
    return chosen


def _may_be_link(node: Node) -> bool:
    return (
        node.kind in schema.LINK_OPS
        and features(node) <= _LINK_FEATURES
        and node.inputs[Input.X].dtype == node.outputs[0].dtype
    )


def _followers(node: Node) -> list[Node]:
    y = node.outputs[0]
    readers = (reader for reader in dict.fromkeys(y.readers) if _may_be_link(reader))
    fitting = [r for r in readers if r.inputs[Input.X] is y and chain_kernels.may_follow(node, r)]
    return fitting[:_MOST_FOLLOWERS]


def _channels_saved(chain: Chain) -> int:
    """For each pixel, those that are not loaded and those that are not stored either."""
    return sum(
        len(passed_on(maker, reader)) + len(written_channels(maker)) * (not _is_stored(maker))
        for maker, reader in pairwise(chain)
    )


def _is_stored(maker: Node) -> bool:
    return maker.outputs[0].sole_reader is None


def _is_valid(chain: Chain, position: dict[Node, int]) -> bool:
    return (
        chain_kernels.takes(chain)
        and not any(_overwrites(chain, index) for index in range(1, len(chain)))
        and not _waits_for_itself(chain, position, position[chain[0]])
    )


def _destination(node: Node) -> Tensor | None:
    return (
        node.input(schema.destination_position(node.op)) if "output_start" in node.attrs else None
    )


def _overwrites(chain: Chain, index: int) -> bool:
    """Whether a link writes memory that an earlier one reads, and in one kernel may still need."""
    writer, versions = chain[index], set()
    tensor = _destination(writer)
    while tensor is not None:
        versions.add(tensor)
        tensor = _destination(tensor.producer) if tensor.producer else None
    is_stored = writer is chain[-1] or _is_stored(writer)
    return any(
        not set(read_channels(link, place)).isdisjoint(written_channels(writer))
        for link in chain[:index]
        for place, source in enumerate(link.inputs)
        if source in versions and (is_stored or place != Input.Z)
    )


def _waits_for_itself(chain: Chain, position: dict[Node, int], floor: int) -> bool:
    """Whether a link needs an earlier one's result, other than as its X."""
    if not any(map(_is_stored, chain[:-1])):
        return False
    pending = [tensor for link in chain[1:] for tensor in link.inputs[1:]]
    seen: set[Node] = set()
    while pending:
        node = pending.pop().producer
        if node is not None and node not in seen and position[node] >= floor:
            seen.add(node)
            pending += node.inputs
    return not seen.isdisjoint(chain)


def _join(graph: Graph, chain: Sequence[Node]) -> Node:
    inputs: list[Tensor | None] = [None] * len(schema.SPECS[schema.CONV_CHAIN].inputs)
    inputs[0] = chain[0].inputs[Input.X]
    outputs = [Variable("") for _ in chain]
    attrs: dict[str, Any] = {}
    inner = [name for link in chain for name in link.inner_tensors]
    for link, slot in zip(chain, links.slots(len(chain)), strict=True):
        prefix, y = schema.LINK_PREFIXES[slot], link.outputs[0]
        for own, at in links.positions(link.op, slot).items():
            inputs[at] = link.input(own)
        attrs |= {prefix + name: value for name, value in {"op": link.op, **link.attrs}.items()}
        graph.context.report.fusions["+".join(link.pattern)] += 1
        if link is chain[-1] or _is_stored(link):
            outputs[slot] = y
            continue
        inner += (name for result in link.outputs for name in result.stands_for)
        if "output_start" in link.attrs:  # Only an output can take over its destination's memory.
            outputs[slot] = graph.variable(f"{y.name}_transient", y.dtype, y.shape)
            attrs[f"{prefix}transient"] = 1
    while not outputs[-1].name:
        outputs.pop()
    graph.context.report.blocks[chain_kernels.name_of(chain)] += 1
    node = graph.add(schema.CONV_CHAIN, inputs, outputs, attrs, chain)
    node.inner_tensors = tuple(inner)
    return node
