"""Let a float conv's prologue do the work of the Clip ahead of its BatchNorm, as in a DenseNet.

Clip, BatchNorm and Clip together clamp each channel to bounds of its own. The BatchNorm stretches
those to the second Clip's, and the conv's weights and bias take that back.
"""

import numpy as np

from onnxfuse.analysis.features import features
from onnxfuse.ir.graph import FLOAT, Graph, Node
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input
from onnxfuse.passes.quantized.layers import PLAIN

# A channel that spans less of the second Clip's range, a sixteenth of a step, counts as constant.
_LEAST_SHARE = 2.0**-12


def fold_early_clamps(graph: Graph) -> None:
    for conv in graph.nodes:
        if conv.kind == schema.FUSED_CONV and features(conv) <= PLAIN:
            steps = _steps_before(conv)
            if steps and conv.attrs["group"] == 1 and not any(conv.attrs["pads"]):
                _fold(graph, conv, *steps)
    graph.tidy()


def _steps_before(conv: Node) -> list[Node]:
    """The second Clip, the BatchNorm and the first Clip, unless an epilogue can take that one."""
    nodes = [conv]
    while len(nodes) < 4 and (x := nodes[-1].inputs[0]).sole_reader and x.producer:
        nodes.append(x.producer)
        if not nodes[-1].inputs:
            return []
    if len(nodes) < 4 or any(node.keep_fp32 for node in nodes):
        return []
    _, second, norm, first = nodes
    source = first.inputs[0].producer
    is_norm = norm.kind == schema.POINTWISE and features(norm) == {"X", "W", "B"}
    is_alone = source is not None and source.kind in (schema.CHANNEL_CONCAT, schema.POOL)
    has_range = second.grid is not None and second.grid.bounds[0] < second.grid.bounds[1]
    return nodes[1:] if first.grid and has_range and is_norm and is_alone else []


def _fold(graph: Graph, conv: Node, second: Node, norm: Node, first: Node) -> None:
    scale, shift, weight = norm.constant(Input.W), norm.constant(Input.B), conv.constant(Input.W)
    if scale is None or shift is None or weight is None or not (first.grid and second.grid):
        return
    low, high = second.grid.bounds
    ends = np.sort(np.clip(np.outer(first.grid.bounds, scale) + shift, low, high), axis=0)
    shares = (ends[1] - ends[0]) / (high - low)
    shares[shares < _LEAST_SHARE] = 0
    offsets = ends[0] - low * shares
    stretches = np.divide(1, shares, np.zeros_like(shares), where=shares > 0)
    bias = conv.constant(Input.B)
    added = (weight * offsets).reshape(len(weight), -1).sum(1)
    for node, index, values, dtype in (
        (norm, Input.W, scale * stretches, FLOAT),
        (norm, Input.B, (shift - offsets) * stretches, FLOAT),
        (conv, Input.W, weight * shares, conv.inputs[Input.W].dtype),
        (conv, Input.B, added if bias is None else bias + added, FLOAT),
    ):
        node.set_input(index, graph.constant(f"{node.name}_stretched", values, dtype))
    norm.inputs[Input.X] = first.inputs[0]
    for tensor in (*norm.outputs, *second.outputs):
        tensor.origin, tensor.original = None, False
