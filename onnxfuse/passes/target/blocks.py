"""Join neighbouring layers that a kernel may run as one.

This file knows what the ops can express, and block_kernels.py where a kernel can gain from that.
The library decides for each input size, and runs the layers one by one where that is faster.
"""

from collections.abc import Mapping
from typing import Any

from onnxfuse.analysis.features import features, weight_shape
from onnxfuse.ir.graph import FLOAT, Constant, Graph, Node, Tensor, Variable
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input, QuantizedInput
from onnxfuse.passes.conditions import types_are_final
from onnxfuse.passes.phase import needs
from onnxfuse.passes.target import block_kernels

_GEOMETRY = ("strides", "dilations", "pads", "auto_pad", "group")
_ACTIVATION = ("activation", "activation_params")
SIMPLE_FEATURES = {"X", "W", "B", *_GEOMETRY, *_ACTIVATION}
_WITHOUT_POOL = {"Z", "pad_mode", *schema.STORE_ATTRIBUTES}
# A shortcut continues the conv's own sum, so no activation may come before the addition.
_WITH_SHORTCUT = {
    *("X", "W", "B", "Z", "scale", "shift", "slope2"),
    *("residual", "activation2", "activation2_params", *_GEOMETRY),
}
_SHORTCUT_PLACES = {
    QuantizedInput.SHORTCUT: QuantizedInput.X,
    QuantizedInput.SHORTCUT_W: QuantizedInput.W,
    QuantizedInput.SHORTCUT_B: QuantizedInput.B,
    QuantizedInput.SHORTCUT_W_SCALE: QuantizedInput.W_SCALE,
}


@needs(types_are_final)
def fuse_blocks(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.kind == schema.FUSED_CONV:
            _take_pool(graph, node)
            _take_shortcut(graph, node)
            _make_mobile(graph, node)
        elif node.kind == schema.QUANTIZED_CONV:
            _take_quantized_shortcut(graph, node)
    graph.tidy()


def _is_simple(node: Node, dtype: int) -> bool:
    """Whether the node is a product in `dtype`, with at most a bias and an activation."""
    return (
        node.kind in (schema.FUSED_CONV, schema.FUSED_GEMM)
        and features(node) <= SIMPLE_FEATURES
        and node.inputs[Input.X].dtype == node.outputs[0].dtype == dtype
    )


def _is_one_by_one(node: Node, dtype: int, *, strided: bool = False) -> bool:
    return (
        _is_simple(node, dtype)
        and block_kernels.has_one_tap(node)
        and (strided or set(node.attrs.get("strides", ())) <= {1})
    )


def _prefixed(prefix: str, attrs: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {prefix + name: attrs[name] for name in names if name in attrs}


def _take_pool(graph: Graph, conv: Node) -> None:
    """A stem takes its max pool."""
    pool = conv.outputs[0].sole_reader
    if pool is None or pool.kind != schema.POOL or pool.attrs["mode"] != "max":
        return
    if features(conv) & _WITHOUT_POOL or not block_kernels.takes_pool(conv, pool):
        return
    conv.attrs |= _prefixed("pool_", pool.attrs, schema.POOL_WINDOW)
    pooled = pool.outputs[0]
    graph.remove(pool)
    conv.outputs[0] = pooled
    conv.pattern += ("MaxPool",)
    graph.context.report.blocks["stem with its pool"] += 1


def _take_shortcut(graph: Graph, conv: Node) -> None:
    """A projection shortcut becomes further terms of the sum that it is added to."""
    z = conv.input(Input.Z)
    side = z.producer if z is not None and z.sole_reader else None
    if side is None or side.kind != schema.FUSED_CONV or "activation" in side.attrs:
        return
    if not _is_one_by_one(side, conv.outputs[0].dtype, strided=True):
        return
    if not features(conv) <= _WITH_SHORTCUT or conv.attrs["residual"] != "Add":
        return
    if weight_shape(side)[0] != weight_shape(conv)[0]:  # Z is broadcast.
        return
    if not block_kernels.takes_shortcut(conv, side):
        return
    biases = [bias for node in (conv, side) if (bias := node.constant(Input.B)) is not None]
    if biases:
        conv.set_input(
            Input.B, graph.constant(f"{conv.name}_bias", sum(biases[1:], biases[0]), FLOAT)
        )
    conv.set_input(Input.SHORTCUT, side.inputs[Input.X])
    conv.set_input(Input.SHORTCUT_W, side.inputs[Input.W])
    _replace_residual(graph, conv, side)


def _take_quantized_shortcut(graph: Graph, conv: Node) -> None:
    """Its bytes are made where they are added."""
    z = conv.input(QuantizedInput.Z)
    side = z.producer if z is not None and z.sole_reader else None
    if side is None or side.kind != schema.QUANTIZED_CONV or conv.inputs[Input.X] is z:
        return
    if not side.attrs.keys() <= {*_GEOMETRY, "output_grid"} or not block_kernels.has_one_tap(side):
        return
    if side.attrs["output_grid"] != conv.attrs["residual_grid"]:
        return
    if block_kernels.takes_quantized_shortcut(conv):
        for place, source in _SHORTCUT_PLACES.items():
            conv.set_input(place, side.inputs[source])
        _replace_residual(graph, conv, side)


def _replace_residual(graph: Graph, conv: Node, side: Node) -> None:
    conv.set_input(Input.Z, Variable(""))
    conv.attrs["shortcut_strides"] = side.attrs["strides"]
    conv.pattern = (*side.pattern, *conv.pattern)
    graph.remove(side)
    graph.context.report.blocks["convolution with its projection shortcut"] += 1


def _make_mobile(graph: Graph, conv: Node) -> None:
    """A depthwise conv takes the 1x1 that feeds it, and the squeeze-excite gate that it feeds.

    One with wider groups takes only the gate.
    """
    y = conv.outputs[0]
    if not _is_simple(conv, y.dtype):
        return
    is_depthwise = block_kernels.takes_depthwise(conv)
    expand = _expansion(conv) if is_depthwise else None
    gate = _gate_layers(y) if is_depthwise or block_kernels.takes_gate_alone(conv) else []
    if expand is None and not gate:
        return
    inputs: list[Tensor | None] = [
        (expand or conv).inputs[Input.X],
        conv.inputs[Input.W],
        conv.input(Input.B),
    ]
    attrs = dict(conv.attrs)
    layers = (expand, *(gate[1:] or (None, None)))
    for prefix, layer in zip(schema.MOBILE_LAYERS, layers, strict=True):
        inputs += [_as_matrix(graph, layer), layer.input(Input.B)] if layer else [None, None]
        attrs |= _prefixed(f"{prefix}_", layer.attrs if layer else {}, _ACTIVATION)
    outputs = [y, *(gate[-1].outputs if gate else ())]
    pattern = (
        *(expand.pattern if expand else ()),
        *conv.pattern,
        *(["SqueezeExcite"] if gate else []),
    )
    replaced = [conv, *([expand] if expand else []), *gate]
    graph.add(schema.MOBILE_CONV, inputs, outputs, attrs, replaced).pattern = pattern
    graph.context.report.blocks.update(
        name
        for name, present in (
            ("depthwise with its expansion", expand),
            (f"{'depthwise' if is_depthwise else 'grouped'} with its squeeze-excite gate", gate),
        )
        if present
    )


def _expansion(conv: Node) -> Node | None:
    x = conv.inputs[Input.X]
    layer = x.producer
    if layer is None or not x.sole_reader or not _is_one_by_one(layer, x.dtype):
        return None
    return layer if block_kernels.takes_expansion(layer) else None


def _gate_layers(y: Tensor) -> list[Node]:
    """The global mean and the two dense layers that make a gate of `y`, or nothing."""
    for mean in y.readers:
        if mean.kind != schema.GLOBAL_POOL or mean.attrs["mode"] != "average":
            continue
        layers = [mean]
        while len(layers) < 3 and (layer := layers[-1].outputs[0].sole_reader):
            if not _is_one_by_one(layer, y.dtype):
                break
            layers.append(layer)
        if len(layers) == 3 and y.shape and weight_shape(layers[2])[0] == y.shape[-1]:
            return layers
    return []


def _as_matrix(graph: Graph, layer: Node) -> Constant:
    weight = layer.inputs[Input.W]
    assert isinstance(weight, Constant)
    return graph.constant(
        f"{weight.name}_matrix", weight.array.reshape(weight.shape[0], -1), weight.dtype
    )
