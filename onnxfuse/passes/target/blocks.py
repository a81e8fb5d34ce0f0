"""Join neighbouring layers that Hopper's kernels can run as one.

The rules here only say where a gain is possible. The library decides for each input size, and runs
the layers one by one where that is faster.
"""

from collections.abc import Mapping
from typing import Any

from onnxfuse.ir.graph import BFLOAT16, FLOAT, FLOAT16, Constant, Graph, Node, Tensor, Variable
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input
from onnxfuse.passes.conditions import types_are_final
from onnxfuse.passes.phase import needs

_VECTOR = 8  # 16-bit channels in 16 bytes
_STEM_ROW = 24  # the most elements in one row of a stem's filter
# Each slab of the depthwise kernel reads the whole narrow input, so a wide one costs too much.
_MAX_EXPANSION_INPUT = 192
_GEOMETRY = ("strides", "dilations", "pads", "auto_pad", "group")
_ACTIVATION = ("activation", "activation_params")


@needs(types_are_final)
def fuse_blocks(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.kind == schema.FUSED_CONV:
            _take_pool(graph, node)
        if node.kind == schema.FUSED_CONV and node.outputs[0].dtype in (FLOAT16, BFLOAT16):
            _take_shortcut(graph, node)
            _make_mobile(graph, node)
    graph.tidy()


def _weight_shape(node: Node) -> tuple[int, ...]:
    weight = node.inputs[Input.W]
    assert isinstance(weight, Constant)
    return weight.shape


def _is_simple(node: Node, dtype: int) -> bool:
    """Whether the node is a product in `dtype`, with at most a bias and an activation."""
    return (
        node.kind in (schema.FUSED_CONV, schema.FUSED_GEMM)
        and len(node.inputs) <= Input.B + 1
        and node.attrs.keys() <= {*_GEOMETRY, *_ACTIVATION}
        and node.inputs[Input.X].dtype == node.outputs[0].dtype == dtype
    )


def _is_one_by_one(node: Node, dtype: int, *, strided: bool = False) -> bool:
    return (
        _is_simple(node, dtype)
        and set(_weight_shape(node)[1:-1]) <= {1}
        and not any(node.attrs.get("pads", ()))
        and node.attrs.get("group", 1) == 1
        and (strided or set(node.attrs.get("strides", ())) <= {1})
    )


def _prefixed(prefix: str, attrs: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {prefix + name: attrs[name] for name in names if name in attrs}


def _take_pool(graph: Graph, conv: Node) -> None:
    """A ResNet's 7x7 stem takes its 3x3 max pool."""
    pool, shape = conv.outputs[0].sole_reader, _weight_shape(conv)
    if pool is None or pool.kind != schema.POOL or pool.attrs["mode"] != "max":
        return
    windows = [
        shape[1:-1],
        conv.attrs["strides"],
        *map(pool.attrs.get, ("kernel_shape", "strides")),
    ]
    if [tuple(window or ()) for window in windows] != [(7, 7), (2, 2), (3, 3), (2, 2)]:
        return
    if (
        shape[-2] * shape[-1] > _STEM_ROW
        or conv.attrs["group"] != 1
        or conv.input(Input.Z) is not None
    ):
        return
    conv.attrs |= _prefixed("pool_", pool.attrs, schema.POOL_WINDOW)
    pooled = pool.outputs[0]
    graph.remove(pool)
    conv.outputs[0] = pooled
    conv.pattern += ("MaxPool",)
    graph.context.report.blocks["stem with its pool"] += 1


def _take_shortcut(graph: Graph, conv: Node) -> None:
    """A projection shortcut becomes further terms of the sum that it is added to."""
    z, shape = conv.input(Input.Z), _weight_shape(conv)
    side = z.producer if z is not None and z.sole_reader else None
    if side is None or side.kind != schema.FUSED_CONV or "activation" in side.attrs:
        return
    if not _is_one_by_one(side, conv.outputs[0].dtype, strided=True) or len(shape) != 4:
        return
    # With an activation before the addition, the two are no longer one sum.
    if "activation" in conv.attrs or conv.attrs["residual"] != "Add" or conv.attrs["group"] != 1:
        return
    if len(conv.inputs) > Input.INPUT_SCALE or any(
        name.startswith("input_") for name in conv.attrs
    ):
        return
    filters, *_, channels = _weight_shape(side)
    if (
        filters != shape[0]
        or shape[-1] <= 32
        or any(n % _VECTOR for n in (filters, channels, shape[-1]))
    ):
        return
    biases = [bias for node in (conv, side) if (bias := node.constant(Input.B)) is not None]
    if biases:
        conv.set_input(
            Input.B, graph.constant(f"{conv.name}_bias", sum(biases[1:], biases[0]), FLOAT)
        )
    conv.set_input(Input.Z, Variable(""))
    conv.set_input(Input.SHORTCUT, side.inputs[Input.X])
    conv.set_input(Input.SHORTCUT_W, side.inputs[Input.W])
    conv.attrs["shortcut_strides"] = side.attrs["strides"]
    conv.pattern = (*side.pattern, *conv.pattern)
    graph.remove(side)
    graph.context.report.blocks["convolution with its projection shortcut"] += 1


def _make_mobile(graph: Graph, conv: Node) -> None:
    """A depthwise conv takes the 1x1 that feeds it, and the squeeze-excite gate that it feeds."""
    y = conv.outputs[0]
    if not _is_simple(conv, y.dtype) or not _suits_depthwise_kernel(conv):
        return
    expand, gate = _expansion(conv), _gate_layers(y)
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
            ("depthwise with its squeeze-excite gate", gate),
        )
        if present
    )


def _suits_depthwise_kernel(conv: Node) -> bool:
    filters, *kernel, group_channels = _weight_shape(conv)
    return (
        kernel in ([3, 3], [5, 5])
        and list(conv.attrs["strides"]) in ([1, 1], [2, 2])
        and set(conv.attrs.get("dilations", ())) <= {1}
        and filters == group_channels * conv.attrs["group"]
        and filters % _VECTOR == _VECTOR % group_channels == 0
    )


def _expansion(conv: Node) -> Node | None:
    x = conv.inputs[Input.X]
    layer = x.producer
    if layer is None or not x.sole_reader or not _is_one_by_one(layer, x.dtype):
        return None
    filters, *_, channels = _weight_shape(layer)
    return (
        layer
        if channels % _VECTOR == 0 and channels <= min(filters, _MAX_EXPANSION_INPUT)
        else None
    )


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
        if len(layers) == 3 and y.shape and _weight_shape(layers[2])[0] == y.shape[-1]:
            return layers
    return []


def _as_matrix(graph: Graph, layer: Node) -> Constant:
    weight = layer.inputs[Input.W]
    assert isinstance(weight, Constant)
    return graph.constant(
        f"{weight.name}_matrix", weight.array.reshape(weight.shape[0], -1), weight.dtype
    )
