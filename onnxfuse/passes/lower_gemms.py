"""Turn the fully connected layers that a conv region feeds into FusedGemm.

These are classifier heads and ConvNeXt-style MLPs. Attention ends a region, so the layers of a
transformer are left to ONNX Runtime.
"""

import numpy as np

from onnxfuse import schema
from onnxfuse.ir.graph import FLOAT, FLOAT_TYPES, Constant, Graph, Node, Variable
from onnxfuse.passes.activations import channel_vector
from onnxfuse.passes.layout_rules import ELEMENTWISE
from onnxfuse.passes.numerics import in_range, peaks, scale_filters

_RESHAPES = ("Reshape", "Flatten", "Squeeze")
_KEEP_LAYOUT = ("LayerNormalization", "BatchNormalization", "ReduceMean")


def lower_gemms(graph: Graph) -> None:
    transposed: dict[Constant, Constant] = {}
    for node in list(graph.nodes):
        if node.kind in ("Gemm", "MatMul") and node.inputs[0].in_region:
            _lower(graph, node, transposed)
        elif _continues_region(node):
            node.outputs[0].in_region = True
    graph.tidy()


def _continues_region(node: Node) -> bool:
    if node.kind in _RESHAPES and len(node.outputs[0].shape or ()) == 2:
        x = node.inputs[0]
        is_exit = x.producer is not None and x.producer.kind == "Transpose"
        return x.in_region or bool(is_exit and x.producer and x.producer.inputs[0].in_region)
    if node.kind in ELEMENTWISE or node.kind in _KEEP_LAYOUT:
        variables = [t for t in node.inputs if t.name and isinstance(t, Variable)]
        return bool(variables) and all(tensor.in_region for tensor in variables)
    return False


def _lower(graph: Graph, node: Node, transposed: dict[Constant, Constant]) -> None:
    x, weight, addend, y = node.inputs[0], node.inputs[1], node.input(2), node.outputs[0]
    if not isinstance(weight, Constant) or weight.dtype not in FLOAT_TYPES:
        return
    if len(weight.shape) != 2 or 0 in weight.shape or not 2 <= len(x.shape or ()) <= 5:
        return
    bias = None if addend is None else channel_vector(addend, y)
    alpha, beta = node.attrs.get("alpha", 1.0), node.attrs.get("beta", 1.0)
    if node.attrs.get("transA") or (addend is not None and bias is None):
        return
    if alpha != 1 and not in_range(peaks(weight.array) * alpha, weight.dtype):
        return
    if not node.attrs.get("transB"):
        if weight not in transposed:
            values = np.ascontiguousarray(weight.array.T)
            transposed[weight] = graph.constant(f"{weight.name}_transposed", values)
        weight = transposed[weight]
    if alpha != 1:
        scaled = scale_filters(weight.array, np.full(weight.shape[0], alpha))
        weight = graph.constant(f"{weight.name}_scaled", scaled)
    shift = None if bias is None else graph.constant(f"{y.name}_bias", bias * beta, FLOAT)
    graph.add(schema.FUSED_GEMM, [x, weight, shift], [y], replaces=[node])
    y.in_region = True
