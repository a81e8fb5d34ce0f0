"""Let a conv that ends a region store the layout and the type that its readers need."""

import numpy as np

from onnxfuse.analysis.channel_ranges import VECTOR_BYTES
from onnxfuse.analysis.features import features, weight_shape
from onnxfuse.analysis.numerics import numpy_type
from onnxfuse.analysis.views import channels_last, inverse
from onnxfuse.ir.graph import FLOAT, Constant, Graph, Node
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input
from onnxfuse.passes.conditions import types_are_final
from onnxfuse.passes.phase import needs
from onnxfuse.report import Leftover

_NEEDS_A_PLAIN_STORE = {"pool_kernel_shape", "output_start", "norm_group_channels"}
# Ops that cost the same or less if the Cast after them comes before, as does a resize.
_CARRIERS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice")
# The kernels for this few filters gain nothing from whole vectors of them.
_MAX_UNPADDED_FILTERS = 16


@needs(types_are_final)
def fuse_stores(graph: Graph) -> None:
    for conv in graph.nodes:
        if conv.kind == schema.FUSED_GEMM and _ends_the_model(conv):
            _store_float32(graph, conv)
        elif conv.kind in schema.CONV_OPS and not features(conv) & _NEEDS_A_PLAIN_STORE:
            # The Cast may come before the Transpose or after it.
            _store_float32(graph, conv)
            reason = _store_channels_first(graph, conv)
            _store_float32(graph, conv)
            forms = ["float32"] * ("output_like" in features(conv))
            forms += [f"channels-first, since {reason}"] if reason else []
            if forms:
                graph.context.report.stores.append(Leftover(conv.name, " and ".join(forms)))
                _pad_filters(graph, conv)
    graph.tidy()


def _ends_the_model(gemm: Node) -> bool:
    """Whether its Cast gives an output, and so may be the model's only kernel that is not ours."""
    reader = gemm.outputs[0].sole_reader
    return reader is not None and reader.kind == "Cast" and reader.outputs[0].is_output


def _store_channels_first(graph: Graph, conv: Node) -> str | None:
    """Return why the region ends, if the conv has taken its Transpose."""
    y = conv.outputs[0]
    transpose = y.sole_reader
    if transpose is None or transpose.kind != "Transpose" or y.shape is None:
        return None
    if tuple(transpose.attrs.get("perm", ())) != inverse(channels_last(len(y.shape))):
        return None
    result = transpose.outputs[0]
    graph.remove(transpose)
    conv.outputs[0] = result
    conv.attrs["output_layout"] = "channels_first"
    return transpose.reason or "the model transposes it"


def _store_float32(graph: Graph, conv: Node) -> None:
    carried = [conv.outputs[0]]
    while (node := carried[-1].sole_reader) is not None and _carries(node):
        carried.append(node.outputs[0])
    if node is None or node.kind != "Cast" or node.outputs[0].dtype != FLOAT:
        return
    if {tensor.dtype for tensor in carried} == {conv.inputs[Input.W].dtype} - {FLOAT}:
        for tensor in carried:
            tensor.dtype = FLOAT
        graph.bypass(node, carried[-1])
        like = graph.constant(f"{conv.name}_output_like", np.zeros((), np.float32))
        conv.set_input(Input.OUTPUT_LIKE, like)


def _carries(node: Node) -> bool:
    if node.kind == schema.SPATIAL_RESIZE:
        return features(node).isdisjoint(schema.RESIZE_EXTRAS)
    return node.kind in _CARRIERS


def _pad_filters(graph: Graph, conv: Node) -> None:
    """Whole vectors of filters open the fast kernels to the conv, and its store drops the rest."""
    filters = weight_shape(conv)[0]
    added = -filters % (VECTOR_BYTES // numpy_type(conv.inputs[Input.W].dtype).itemsize)
    is_free = conv.attrs["group"] == 1 and not features(conv) & {"Z", "shortcut"}
    if not added or filters <= _MAX_UNPADDED_FILTERS or not is_free:
        return
    repeat_filters(graph, conv, filters + added)
    conv.attrs["kept_filters"] = filters


def repeat_filters(graph: Graph, conv: Node, count: int) -> None:
    for index in (Input.W, *schema.OUTPUT_VECTORS):
        if isinstance(constant := conv.input(index), Constant):
            values = constant.array.take(range(count), axis=0, mode="wrap")
            conv.inputs[index] = graph.constant(f"{constant.name}_padded", values, constant.dtype)
