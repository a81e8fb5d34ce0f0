"""Finds the tensors that outgrow float16, and the nodes to keep wide so that they do not."""

import glob
from collections.abc import Mapping

import numpy as np
from onnx import NodeProto, TensorProto

from onnxfuse.files.protos import all_nodes, subgraphs
from onnxfuse.ops import links, schema
from onnxfuse.parity import probes
from onnxfuse.parity.pair import Pair
from onnxfuse.parity.result import Divergence, Overflow
from onnxfuse.parity.survey import Extent

_LARGEST = float(np.finfo(np.float16).max)
# Nodes are kept wide from this share of the range on, since other inputs give other values.
_MARGIN = 0.5


def _typed_like(stored: str, maker: NodeProto) -> str:
    """A conv that stores float32 may round its result to its weights' type on the way."""
    is_conv = maker.domain == schema.DOMAIN and maker.op_type in schema.CONV_OPS
    return maker.input[schema.Input.W] if is_conv and stored == maker.output[0] else stored


def find_overflow(pair: Pair, extents: Mapping[str, Extent]) -> Overflow | None:
    """The first tensor that is too large for the type that the optimized model gives it."""
    counterparts, nodes = pair.counterparts, list(all_nodes(pair.reference))
    narrow = {
        counterpart.tensor: probes.label(maker)
        for stored, maker in reversed(counterparts.makers.items())
        if pair.optimized_types.get(_typed_like(stored, maker)) == TensorProto.FLOAT16
        for counterpart in counterparts.through_casts(stored)
    }
    for node in pair.optimized.graph.node:
        if pair.optimized_types.get("".join(node.output[:1])) == TensorProto.FLOAT16:
            narrow |= dict.fromkeys(links.inner_tensors(node), probes.label(node))
    makers = {name: probes.label(node) for node in nodes for name in node.output}
    main = {name for node in pair.reference.graph.node for name in node.output}
    # What becomes of a subgraph's tensors is not recorded.
    narrow |= {name: label for name, label in makers.items() if name not in main}
    first = next((n for n, e in extents.items() if e.peak > _LARGEST and n in narrow), None)
    if first is None:
        return None
    large = {name for name, extent in extents.items() if extent.peak > _MARGIN * _LARGEST}
    inner = [
        n for n in nodes if not any(subgraphs(n)) and not large.isdisjoint([*n.input, *n.output])
    ]
    # Inlining has renamed what is inside a local function. Naming a call keeps its whole body.
    labels = {probes.label(node) for node in all_nodes(pair.original, functions=False)}
    chosen = [node for node in inner if probes.label(node) in labels]
    if len(chosen) < len(inner):
        calls = {(function.domain, function.name) for function in pair.original.functions}
        chosen += [n for n in all_nodes(pair.original, False) if (n.domain, n.op_type) in calls]
    patterns = [glob.escape(probes.label(node)) for node in chosen]
    reason = f"values reach {extents[first].peak:,.0f}, and float16 ends at {_LARGEST:,.0f}"
    where = Divergence(narrow[first], makers.get(first, first), first, reason)
    return Overflow(where, tuple(dict.fromkeys(patterns)))
