"""Turn the fully connected layers that a conv region feeds into FusedGemm.

These are classifier heads and ConvNeXt-style MLPs. In a hybrid network the layers of its tokens
follow, wherever they lie. A transformer without convs is left to ONNX Runtime.
"""

import math

import numpy as np

from onnxfuse.analysis.activations import channel_vector
from onnxfuse.analysis.hybrids import has_tokens
from onnxfuse.analysis.numerics import in_range, peaks, scale_filters
from onnxfuse.analysis.op_kinds import ELEMENTWISE
from onnxfuse.analysis.views import inverse
from onnxfuse.ir.graph import FLOAT, FLOAT_TYPES, Constant, Graph, Node, Tensor, Variable
from onnxfuse.ops import schema

_RESHAPES = ("Reshape", "Flatten", "Squeeze")
_KEEP_LAYOUT = ("LayerNormalization", "BatchNormalization", "ReduceMean")


def lower_gemms(graph: Graph) -> None:
    transposed: dict[Constant, Constant] = {}
    is_hybrid = has_tokens(graph)
    for node in list(graph.nodes):
        if node.kind in ("Gemm", "MatMul") and (is_hybrid or node.inputs[0].in_region):
            _lower(graph, node, transposed)
        elif _continues_region(node):
            node.outputs[0].in_region = True
    graph.tidy()


def _continues_region(node: Node) -> bool:
    if node.kind in _RESHAPES and len(node.outputs[0].shape or ()) == 2:
        return node.inputs[0].is_near_region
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
        scale = np.full(weight.shape[0], alpha)
        weight = scale_filters(graph, f"{weight.name}_scaled", weight, scale)
    x, weight = _skip_transpose(graph, x, weight)
    shift = None if bias is None else graph.constant(f"{y.name}_bias", bias * beta, FLOAT)
    graph.add(schema.FUSED_GEMM, [x, weight, shift], [y], replaces=[node])
    y.in_region = True


def _skip_transpose(graph: Graph, x: Tensor, weight: Constant) -> tuple[Tensor, Constant]:
    """Flatten a feature map as it is stored, and reorder the weight's columns to match."""
    flatten = x.producer
    if flatten is None or flatten.kind not in _RESHAPES or x.sole_reader is None:
        return x, weight
    restored = flatten.inputs[0]
    transpose = restored.producer
    if transpose is None or transpose.kind != "Transpose" or not restored.shape or not x.shape:
        return x, weight
    perm, sizes = transpose.attrs.get("perm"), restored.shape[1:]
    known = [size for size in sizes if isinstance(size, int)]
    is_whole = len(known) == len(sizes) and x.shape[1:] == (math.prod(known),) == weight.shape[1:]
    if not perm or perm[0] != 0 or not is_whole:
        return x, weight
    columns = weight.array.reshape(-1, *known).transpose(inverse(perm))
    values = np.ascontiguousarray(columns).reshape(weight.shape)
    flat = graph.variable(f"{x.name}_channels_last", x.dtype, x.shape)
    graph.add("Flatten", transpose.inputs, [flat]).keep_fp32 = flatten.keep_fp32
    return flat, graph.constant(f"{weight.name}_channels_last", values, weight.dtype)
