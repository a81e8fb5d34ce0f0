"""Run a region's remaining float16 Pads as depthwise convs of one tap, whose weight is 1.

The CUDA provider's own Pad is many times slower than a copy.
"""

import numpy as np

from onnxfuse.analysis.pixels.pads import pad_label, pad_mode, reflects_too_far, spatial_amounts
from onnxfuse.analysis.views import has_pixels
from onnxfuse.ir.graph import FLOAT16, Graph, Node
from onnxfuse.ops import schema
from onnxfuse.passes.conditions import types_are_final
from onnxfuse.passes.phase import needs


@needs(types_are_final)
def lower_pads(graph: Graph) -> None:
    for node in list(graph.nodes) if graph.context.target_type in (0, FLOAT16) else ():
        if node.kind == "Pad" and node.inputs[0].in_region and node.inputs[0].dtype == FLOAT16:
            _lower(graph, node)
    graph.tidy()


def _lower(graph: Graph, pad: Node) -> None:
    x, mode, amounts = pad.inputs[0], pad_mode(pad), spatial_amounts(pad, -1)
    if mode is None or amounts is None or not has_pixels(graph, x):
        return
    channels = (x.shape or ())[-1]
    if not isinstance(channels, int) or not channels or reflects_too_far(pad, amounts, -1):
        return
    ones = [1] * (len(amounts) // 2)
    weight = graph.constant(f"{pad.label}_ones", np.ones((channels, *ones, 1), np.float16))
    attrs = {"strides": ones, "dilations": ones, "pads": amounts, "group": channels}
    attrs |= {"pad_mode": mode} if mode != "zeros" else {}
    graph.add(schema.FUSED_CONV, [x, weight], pad.outputs, attrs, [pad]).pattern = (
        pad_label(mode),
    )
