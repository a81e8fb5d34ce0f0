"""Let a float16 stem read an image's bytes, and write those of a quantized network."""

import numpy as np
import onnx

from onnxfuse.analysis.channel_ranges import VECTOR_BYTES
from onnxfuse.analysis.convs import is_stem
from onnxfuse.analysis.features import features, weight_shape
from onnxfuse.ir.graph import FLOAT16, Graph, Node
from onnxfuse.ops import schema
from onnxfuse.ops.grid import UNBOUNDED, Bounds, clamped
from onnxfuse.ops.schema import Input
from onnxfuse.passes.target.stores import repeat_filters

_CLAMPS = ("Identity", "Relu", "Clip")
_WITHOUT_BYTES = {
    *("scale", "shift", "shortcut", "output_start", "output_like", "norm_group_channels"),
    *schema.STORE_ATTRIBUTES,
}


def fuse_byte_ends(graph: Graph) -> None:
    for conv in graph.nodes:
        is_half = conv.kind == schema.FUSED_CONV and conv.inputs[Input.W].dtype == FLOAT16
        if is_half and is_stem(conv):
            _read_bytes(conv)
            _write_bytes(graph, conv)
    graph.tidy()


def _read_bytes(conv: Node) -> None:
    x = conv.inputs[Input.X]
    cast = x.producer
    if cast is None or cast.kind != "Cast" or "input_start" in conv.attrs:
        return
    if cast.inputs[0].dtype == onnx.TensorProto.UINT8 and cast.inputs[0].shape == x.shape:
        conv.inputs[Input.X] = cast.inputs[0]


def _bounds(node: Node, name: str) -> Bounds:
    low, high = node.attrs.get(f"{name}_params", UNBOUNDED)
    return (0.0 if node.attrs.get(name) == "Relu" else low), high


def _write_bytes(graph: Graph, conv: Node) -> None:
    reader = conv.outputs[0].sole_reader
    if reader is None or reader.kind != schema.REQUANTIZE or features(conv) & _WITHOUT_BYTES:
        return
    filters = weight_shape(conv)[0]
    if reader.attrs.get("input_channels", filters) != filters:
        return
    is_first_last = conv.attrs.get("activation", "Identity") in _CLAMPS
    last = (
        "activation2"
        if features(conv) & {"Z", "activation2"} or not is_first_last
        else "activation"
    )
    if conv.attrs.get(last, "Identity") not in _CLAMPS:
        return
    if "output_channels" in reader.attrs:
        # Unless the range only pads the channels, it is a part of a Concat.
        added = reader.attrs["output_channels"] - filters
        if added >= VECTOR_BYTES or conv.attrs["group"] > 1 or conv.input(Input.Z) is not None:
            return
        repeat_filters(graph, conv, reader.attrs["output_channels"])
    if "activation" in reader.attrs:
        bounds = clamped(_bounds(conv, last), _bounds(reader, "activation"))
        conv.attrs |= {last: "Clip", f"{last}_params": list(bounds)}
    conv.attrs["output_grid"] = reader.attrs["output_grid"]
    conv.set_input(Input.OUTPUT_LIKE, graph.constant("output_like", np.zeros((), np.uint8)))
    stored = reader.outputs[0]
    graph.remove(reader)
    conv.outputs[0] = stored
